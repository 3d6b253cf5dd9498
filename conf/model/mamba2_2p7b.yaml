defaults: [custom, _self_]

source: state-spaces/mamba2-2.7b
geometry: {layers: 64, d_model: 2560, heads: 80, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
