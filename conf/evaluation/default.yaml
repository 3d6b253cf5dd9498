split: confirm
samples: null # for each record count and form; default: all
windows: 130
window: 2048
max_new_tokens: 12
batch_size: 32
statistics:
  draws: 10000
  seed: 20260928
  confidence: 0.95
  perplexity_margin: 0.01
