# @package _global_
job: import_adapter
