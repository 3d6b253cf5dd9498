objective:
  answer_ce: 1.0
  prose_ce: 0.5
  kl: 0.5
  closure: 3.0
  gate_budget: 0.006
  gate_excess: 10.0
optimizer:
  rate: 1.0e-4
  router_rate: 3.0e-4
  betas: [0.9, 0.999]
  eps: 1.0e-8
  weight_decay: 0.0
  clip: 1.0
rate_multiplier: null # default: model.tuned's for the weights that it was tuned on, else 1
scaler:
  initial: 1024.0
  growth_interval: 2000
  max_overflows: 8
order:
  case_seed: 2026092803
  prose_seed: 20260928
  segment: 512
  pairs: 1
  fresh: false # a new case for every pair, in place of passes over the split
router_bias: -4.0
logit_chunk: 64
recompute: null # default: when the activations are large
teacher_cache_mib: 512 # of the teacher's outputs, kept for when their prose comes round again
probe_tokens: 128
