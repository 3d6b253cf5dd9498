# The bytes of sq3p25, spent on fewer and finer coordinates.
name: sq3p25_wide
shares: {int8: 32, int4: 32, dropped: 64}
