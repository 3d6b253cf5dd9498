objective:
  answer_ce: 1.0 # the weight of the cross entropy on a case's answer
  prose_ce: 0.5 # the weight of the cross entropy on prose
  kl: 0.5 # the weight of the KL divergence from the teacher on prose
  closure: 3.0 # the weight of the term that keeps the routers shut on prose
  gate_budget: 0.006 # the mean openness of a router that this term allows
  gate_excess: 10.0 # the weight, within that term, of any openness above it
optimizer:
  rate: 1.0e-4 # AdamW's rate for `V_read` and `g_read`
  router_rate: 3.0e-4 # its rate for the router
  betas: [0.9, 0.999] # the decays of AdamW's two moments
  eps: 1.0e-8 # AdamW's epsilon
  weight_decay: 0.0 # AdamW's weight decay
  clip: 1.0 # the norm to which the unscaled gradients are clipped
# multiplies both rates; default: that of `model.tuned` for the weights that it was tuned on, else 1
rate_multiplier: null
scaler:
  initial: 1024.0 # the first loss scale
  growth_interval: 2000 # the good updates after which it doubles
  max_overflows: 8 # the overflows that a stage survives
order:
  case_seed: 2026092803 # the seed of the first pass over the cases; each further pass takes the next number
  prose_seed: 20260928 # the seed of the order of the prose windows
  segment: 512 # the tokens of prose in a pair
  pairs: 1 # the pairs of a case and a segment, for each rank and update
  fresh: false # draw a new case of the benchmark for every pair, in place of passes over the training split
router_bias: -4.0 # the first value of `router_b`
logit_chunk: 64 # the tokens whose logits exist at once; a Mamba-2 on a CPU takes more while they fit in 4 MiB
# run each layer again in backward, which changes no bit; default: when the activations would pass 256 MiB
recompute: null
teacher_cache_mib: 512 # memory for the teacher's outputs on prose that comes round again, which changes no bit
probe_tokens: 128 # the length of the text on which training and decoding are compared
