# @package _global_
job: generate
