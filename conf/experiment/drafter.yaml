# @package _global_
job: drafter
checkpoint:
  seconds: 300
