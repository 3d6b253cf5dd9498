# @package _global_
job: pretrain
evaluation:
  split: dev # a base is chosen by this score, so confirm stays unseen
