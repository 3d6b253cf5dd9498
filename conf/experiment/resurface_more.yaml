# @package _global_
job: resurface_more
