# 3.25 bits an element.
name: sq3p25
shares: {int8: 16, int4: 64, dropped: 48}
