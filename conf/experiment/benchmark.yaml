# @package _global_
job: benchmark
