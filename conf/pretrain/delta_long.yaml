# The second of three parts of the second bundled base's training: long lists and long distances.
defaults: [delta, _self_]

init: runs/delta/pretrain/export # of pretrain=delta
syllabus:
  episode_tokens: 900
  exam_every: 100
  patience: 400
  lessons:
    - records: [16, 40]
      style: &wordy {record: 3, query: 5, aside: 8, reworded: 0.5, absent: 0.0}
      prose_tokens: 128
      far: 0.2
      distance: 800
    - {records: [16, 72], style: *wordy, prose_tokens: 192, far: 0.15, distance: 2400}
schedule: {updates: 750, warmup: 30}
