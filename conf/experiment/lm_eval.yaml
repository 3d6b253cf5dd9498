# @package _global_
job: lm_eval
