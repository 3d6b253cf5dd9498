# The bundled base.
geometry: {layers: 3, d_model: 128, heads: 16, head_dim: 16, state_size: 128, groups: 1, vocabulary: 2048, tied: true}
start: lookup
mixture:
  prose_rows: 1
  prose_tokens: 512
  episode_tokens: 1000
  first_records: 6
  last_records: 24
  ramp: 0.5
  style: {record: 3, query: 4, aside: 4, reworded: 0.3}
weights: {prose_ce: 0.5, answer_ce: 1.0}
schedule: {updates: 3000, warmup: 50, peak: 1.0, end: 0.0, shape: linear, decay: 0.35}
muon: {rate: 4.0e-3, momentum: 0.95, weight_decay: 0.05, steps: 5}
adam: {rate: 4.0e-3, betas: [0.9, 0.95]}
clip: 1.0
logit_chunk: 512
