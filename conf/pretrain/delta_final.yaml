# The last part: the hardest lesson alone, at a rate that falls to zero.
defaults: [delta_long, _self_]

init: runs/long/pretrain/export # of pretrain=delta_long
syllabus:
  lessons:
    - records: [16, 72]
      style: {record: 3, query: 5, aside: 8, reworded: 0.5, absent: 0.0}
      prose_tokens: 256
      far: 0.1
      distance: 2400
schedule: {updates: 2000, peak: 0.8, end: 0.0, decay: 1.0}
