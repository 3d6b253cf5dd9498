# @package _global_
job: timed_continue
