defaults: [custom, _self_]

source: state-spaces/mamba2-780m
geometry: {layers: 48, d_model: 1536, heads: 48, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
