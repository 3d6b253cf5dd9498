defaults: [gpt_tiny, _self_]

gpt: {layers: 24, heads: 16, width: 1024}
