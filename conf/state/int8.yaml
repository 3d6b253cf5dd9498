# A baseline: every coordinate INT8.
name: int8
shares: {int8: 1, int4: 0, dropped: 0}
