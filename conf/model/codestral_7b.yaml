defaults: [custom, _self_]

source: mistralai/Mamba-Codestral-7B-v0.1
stored_bits: 16
geometry: {layers: 64, d_model: 4096, heads: 128, head_dim: 64, state_size: 128, groups: 8, vocabulary: 32768}
