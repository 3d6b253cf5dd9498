defaults: [custom, _self_]

source: bundled
tuned: # chosen on the dev split; it applies to these weights only
  weights_sha256: 296560419cfb2cbf07dda0239bfc95c817d024a92a8c883fae27e0feaf2b47a4
  rate_multiplier: 10
