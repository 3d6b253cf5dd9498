defaults: [gpt_tiny, _self_]

gpt: {layers: 36, heads: 20, width: 1280}
