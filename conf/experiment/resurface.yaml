# @package _global_
job: resurface
