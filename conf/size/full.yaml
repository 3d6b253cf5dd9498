# @package _global_
# Every default as it stands.
