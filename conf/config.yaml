defaults:
  - _self_
  - model: bundled
  - state: sq3p25
  - calibration: magnitude
  - data: default
  - training: published
  - evaluation: default
  - pretrain: default
  - timed_continue: default
  - replay_finetune: default
  - drafter: default
  - size: full
  - optional sized: ${size}_${calibration}
  - help
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

job: null # the job's name, which `+experiment=` sets
imports: [] # modules to import first, which register plug-ins: a rounding, a verdict or an adapter
# the run folder, which must not exist yet unless the run is resumed; default: a new dated folder under `runs/`
out: null
# `true` carries on in `out`; `auto` also starts the run if `out` does not exist yet; `anyway` carries on even if the
# code now computes something else
resume: false
# the figure of the report that a sweeper optimises, such as `arms.resurface.perplexity`, or a list of them
optimize: null
run: null # the finished run, or the export, that the job works on
parent:
  run: null # the run whose last stage is continued, written `parent=DIR`
  allow_changed: [] # the keys that may differ from the parent's; a key covers those beneath it
  sha256: null # refuse a parent whose last checkpoint has any other hash
seed: 0 # the seed of the order of the training data, and of sampling
threads: null # the threads of each process; default: the cores, divided among the ranks
dry_run: false # print the memory and the disk that the job would take, without loading any weights
check_memory: true # stop before loading if the job would not fit in memory
control: false # also train the same adapter on the unquantized model
report_html: true # write `report.html`
quick: false # set by `size=quick`, so that the exports of such a run say so
max_skips: 25 # the overflows in a row that end a run, in the recipes where an overflow skips its batch

state: # a preset, `state=NAME`, sets `name`, and either `shares` or `dense`
  bits: null # a budget of bits for each element, in place of a preset; it implies `calibration=best`
  int8: null # the coordinates of a row that are kept in INT8; default: the preset's share of the model's N
  int4: null # the coordinates that are kept in INT4
  dropped: null # the coordinates that are not kept; the three sizes must sum to N
  layers: null # the three sizes for each layer, as in `[[8,8,112],...]`, within the bytes that the sizes above take
  # `nearest` by default; `stochastic` adds a uniform number from a hash before rounding down, and `dither` adds one
  # from a fixed golden-ratio sequence. Both depend only on the position and the element, and take 4 bytes in each layer
  # of a sequence. Any other name is a plug-in's
  rounding: null
  seed: null # the seed of stochastic rounding
  stored_scale: null # choose the codes against the FP16 scale that decodes them
  # round a prompt only at the end of each piece, which takes 8 bytes in each layer of a sequence; default: true for a
  # budget, and false for a preset
  exact_prompt: null
  refit: null # fit each scale to its codes, which keeps a slowly decaying state from inflating
  window: null # round the state once in so many tokens, up to 64; default: at every token

adapter:
  kind: resurface # the adapter that is trained: the built-in one, or a plug-in by its name

stages:
  resurface:
    updates: 1536 # the length of the adapter's first stage
    factors: [1.0, 0.1] # what the rates are multiplied by at its first and last update, with a cosine between
  resurface_more:
    updates: 3072 # the length of a continuation
    factors: [0.1, 0.01] # the factors of the rates at the second stage's first and last update
    later_factors: null # for a third or later stage; default: hold the rate at which the parent ended
  resurface_best:
    updates: 1536 # the length of that job's one stage
    factors: [1.0, 0.01] # the factors of the rates at its first and last update

# Lightning's other arguments are refused: precision, clipping, accumulation and stopping belong to the update rule
trainer:
  accelerator: cpu # the kind of device; `auto` takes a GPU if there is one
  strategy: auto # under `auto` and `ddp` every rank holds the whole base; `fsdp` shards it over the ranks
  devices: 1 # the ranks on each node
  num_nodes: 1 # the machines that share the job
  log_every_n_steps: 1 # the updates between two points of TensorBoard's curves
  enable_progress_bar: true # show a bar on a terminal, and a line every 20 seconds elsewhere

callbacks: {} # `+callbacks.NAME._target_=CLASS` adds a Lightning callback
logger: {} # `+logger.NAME._target_=CLASS` adds a Lightning logger

checkpoint:
  every: 768 # the updates between two checkpoints
  seconds: 600 # also save after this long without a checkpoint
  # how many of its newest checkpoints a stage keeps: `all`, or a number from 2; `auto` is 2 for a whole model, and all
  # for an adapter, a LoRA or a drafter
  keep: auto

plan:
  context: 2048 # the tokens of a request, its prompt and its reply together
  memory_gib: 80 # the memory of each GPU
  gpus: 1 # how many GPUs share the model by tensor parallelism; for copies of a model, plan for one and multiply
  kv_dtype: auto # the type of attention's cache, as in vLLM's `--kv-cache-dtype`; `auto` is the model's own
  prefix_caching: true # whether vLLM caches prefixes
  # the size of all weights, which a quantized model needs; default: what the parameters take in the model's type
  weights_gib: null
  # the cache memory on each GPU, if you know it from vLLM's log or set `--kv-cache-memory-bytes`; default: what the
  # weights and the activations leave
  pool_gib: null

frontier:
  bits: [1, 1.5, 2, 2.5, 3.25, 4, 6] # the budgets that are tried
  tolerance: 0.01 # the share of the exact score that may be lost
  agreement: # the limits that take its place where the rows are judged by agreement
    unequal: null # the share of top choices that may differ; default: 5 times the tolerance
    kl: null # the KL divergence that is allowed, in nats a token of the replies; default: half the tolerance
  cases: 4000 # the most cases of the benchmark that a split draws while the bound is undecided
  baselines: [bf16, int8, int4] # the uncalibrated formats that are scored beside `s16`
  window: 8 # each baseline is also tried with this window; null for none. The budgets take `state.window`

release: null # for `check_release`: the folder or hub id of a quantized release of the base
release_revision: null # its branch, tag or commit

prompt: null # for `generate`: one prompt, taken as typed
prompts: null # for `generate`: a file of rows, or a text file with one prompt on each line
generate:
  max_new_tokens: 12 # the most tokens of a continuation
  temperature: 0.0 # 0 is greedy; above 0, the tokens are sampled under `seed`
  top_k: null # sample among so many of the likeliest tokens; default: among all
  top_p: 1.0 # sample among the likeliest tokens that hold this share of the probability
  batch_size: 32 # the prompts that are decoded together
  stop: null # a string or a list of them, in which `\n`, `\r`, `\t` and `\\` are escapes
  chat: false # send each text prompt as a user's message, through the chat template

lm_eval:
  tasks: [] # the harness's tasks, groups and tags, or YAML files
  include_path: null # a folder with more tasks
  limit: null # the documents of each task; default: all
  num_fewshot: null # the examples before each question; default: each task's own
  batch_size: 16 # the sequences in a batch
  # cut contexts from the left to so many tokens, with a warning, and cut long documents into windows; default: nothing
  # is cut
  max_length: null
  chat: false # apply the chat template with the variables of `data.template`, and make each example a turn
  generation: null # laid over each task's `generation_kwargs`, as in `{max_gen_toks:512}`
  metadata: null # for tasks that make their own documents, as in `{max_seq_lengths:[4096]}`
  unsafe_code: false # allow tasks that run the code that a model writes

published:
  adapter: null # for `import_adapter`: the published adapter's file
  calibration: null # the file of its calibration
  checkpoint: null # its last training checkpoint, with which the import can be a `parent`

audit:
  replay: false # `true` does all of the run's work again; `last` trains each stage from its last checkpoint but one

benchmark:
  # what is timed: `shapes` is scans, layers and decoding; `formats` the run's state format beside `sq3p25`; `hybrids` a
  # wrapped layer against the stock one; `llama_cpp` whole models; `ragged` a batch of unequal prompts; `updates` the
  # adapter's training; and `busy` the same beside other processes
  parts: [shapes, formats, hybrids, llama_cpp, ragged, updates, busy]
  tokens: 512 # the length of a scan
  # `base` is `model=`, and each of the others is one random layer of that shape
  shapes: [base, mamba2_130m, nvidia_8b, qwen3_5]
  batches: [1, 64, 128] # the batch sizes of decoding
  prefill: 32768 # the tokens of the long prefill
  updates: 40 # the updates of the adapter that are timed
  gpu_geometry: # on a GPU, updates are also timed on random weights of this shape: the 8B's
    {layers: 56, d_model: 4096, heads: 128, head_dim: 64, state_size: 128, groups: 8, vocabulary: 256000, residual_in_fp32: false}
  repeats: 21 # the most rounds of a race
  seconds: 5 # a race ends after this long, once it has had three rounds
  llama_cpp:
    folder: null # where llama.cpp's programs are; default: on PATH
    other_folders: [] # those of more builds; each row is then a multiple of the build that is fastest there
    # the shape of the Mamba-2 that both sides run
    geometry: {layers: 24, d_model: 768, heads: 24, head_dim: 64, state_size: 128, groups: 1, vocabulary: 50288, tied: true}
    dtypes: [float32, bfloat16] # the types of its weights
    # the shape of a Qwen3.5 that both sides also run, in FP32; null leaves it out
    hybrid: {layers: 24, d_model: 1024, mlp: 3584, heads: 16, head_dim: 128, query_heads: 8, kv_heads: 2, attention_dim: 256, vocabulary: 248320}
    batches: [1, 8, 64] # the batch sizes of decoding
    pieces: [128, 512] # llama.cpp prefills at the faster of these micro-batches

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${recall.folder:${out},runs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep}
    subdir: .
  callbacks:
    recall:
      _target_: recall.cli.sweep.Opening
