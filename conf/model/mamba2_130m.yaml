defaults: [custom, _self_]

source: state-spaces/mamba2-130m
geometry: {layers: 24, d_model: 768, heads: 24, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
