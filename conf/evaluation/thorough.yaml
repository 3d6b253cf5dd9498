# Also what neither training nor calibration has seen: other forms, and prose before the question.
defaults: [default, _self_]

distances: [0, 256, 1024, 4096]
unseen_forms: true
drift: 8
