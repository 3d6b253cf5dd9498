# @package _global_
defaults:
  - override /state: fp32

job: replay_finetune
