# @package _global_
# The same path, too short to learn or measure anything.
stages:
  resurface:
    updates: 16
  resurface_more:
    updates: 16
  resurface_best:
    updates: 16
calibration:
  tokens: 128
evaluation:
  samples: 2
  windows: 2
  drift: 1
  suite_samples: 1
pretrain:
  schedule:
    updates: 16
    warmup: 4
benchmark:
  shapes: [base]
  prefill: 8192
  updates: 16
  gpu_geometry: null
  repeats: 3
