# 3.25 bits an element. A tier left null takes its share of the model's N.
name: sq3p25
shares: {int8: 16, int4: 64, dropped: 48}
int8: null
int4: null
dropped: null
