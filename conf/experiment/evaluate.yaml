# @package _global_
job: evaluate
