defaults: [gpt_tiny, _self_]

gpt: {layers: 48, heads: 25, width: 1600}
