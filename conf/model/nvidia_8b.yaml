# The published protocol: its checkpoint, tokenizer and prose, at the published learning rates.
defaults: [custom, _self_]

source: nvidia/mamba2-8b-3t-4k
revision: b915550c63ba9359f88f44d1f6a600d85af27302
weights_sha256: 47c2766f6aad89d73beafbeaecb334aab902d7370906d081764a90bb7a8bbbcb
tokenizer_sha256: 5862e2f71caf762bc9845662be5fec2867deb58d874568235a02a36c5111cd09
stored_bits: 16
geometry:
  {layers: 56, d_model: 4096, heads: 128, head_dim: 64, state_size: 128, groups: 8, vocabulary: 256000, residual_in_fp32: false}
dataset: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, revision: b08601e04326c79dfdd32d625aee71d232d685c3}
