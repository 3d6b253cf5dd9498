# @package _global_
job: share
