defaults: [custom, _self_]

source: state-spaces/mamba2-370m
geometry: {layers: 48, d_model: 1024, heads: 32, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
