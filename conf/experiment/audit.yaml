# @package _global_
job: audit
