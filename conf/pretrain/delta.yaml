# A gated-delta model of the second bundled base's shape, which learns to recall from a random start.
defaults: [default, _self_]

delta: {layers: 4, width: 128, heads: 2, key_size: 128, value_size: 64, mlp_width: 64, conv_width: 4}
start: plain
syllabus:
  episode_tokens: 1200
  far_weight: 0.5
  exam_every: 50
  exam_batches: 3
  pass_mark: 0.8
  patience: 1500
  lessons:
    - {records: [2, 2], terse: true, style: &bare {record: 0, query: 0, aside: 0, reworded: 0.0, absent: 0.0}}
    - {records: [3, 3], terse: true, style: *bare}
    - {records: [4, 4], terse: true, style: *bare}
    - {records: [4, 8], terse: true, style: *bare}
    - {records: [4, 8], style: {record: 0, query: 0, aside: 2, reworded: 0.3, absent: 0.0}}
    - {records: [4, 8], style: {record: 1, query: 2, aside: 4, reworded: 0.3, absent: 0.0}}
    - {records: [4, 8], style: &wordy {record: 3, query: 4, aside: 8, reworded: 0.5, absent: 0.0}}
    - {records: [8, 16], style: *wordy, prose_tokens: 64}
    - {records: [12, 32], style: *wordy, prose_tokens: 128, far: 0.1, distance: 512}
schedule: {updates: 2000, warmup: 50, peak: 1.0, end: 1.0}
validation: {every: 1000, tokens: 8192}
