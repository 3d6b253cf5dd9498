# @package _global_
job: calibrate
