# The bundled base.
geometry: {layers: 3, d_model: 128, heads: 16, head_dim: 16, state_size: 128, groups: 1, vocabulary: 2048, tied: true}
start: lookup
mixture:
  prose_rows: 1
  prose_tokens: 512
  episode_tokens: 1000
  first_records: 8
  last_records: 64
  ramp: 0.5
  style: {record: 3, query: 4, aside: 8, reworded: 0.3, absent: 0.4}
weights: {prose_ce: 0.3, answer_ce: 1.0}
schedule: {updates: 4500, warmup: 50, peak: 1.0, end: 0.0, shape: linear, decay: 0.4}
muon: {rate: 4.0e-3, momentum: 0.95, weight_decay: 0.15, steps: 5}
adam: {rate: 4.0e-3, betas: [0.9, 0.95], conv_decay: 0.15}
clip: 1.0
logit_chunk: 512
