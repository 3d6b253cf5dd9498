# @package _global_
defaults:
  - override /calibration: best

job: frontier
evaluation:
  windows: 16
  drift: 1
