# Nothing is rounded: a control.
name: fp32
dense: fp32
