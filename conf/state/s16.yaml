# The carry is rounded to FP16: the teacher and the baseline.
name: s16
dense: fp16
