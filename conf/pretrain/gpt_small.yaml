defaults: [gpt_tiny, _self_]

gpt: {layers: 12, heads: 12, width: 768}
