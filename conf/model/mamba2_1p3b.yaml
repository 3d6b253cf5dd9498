defaults: [custom, _self_]

source: state-spaces/mamba2-1.3b
geometry: {layers: 48, d_model: 2048, heads: 64, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
