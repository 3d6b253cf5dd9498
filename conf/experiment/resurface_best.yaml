# @package _global_
defaults:
  - override /calibration: balanced

job: resurface_best
control: true
training:
  order:
    fresh: true
