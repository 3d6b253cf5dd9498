# A baseline: every coordinate INT4.
name: int4
shares: {int8: 0, int4: 1, dropped: 0}
