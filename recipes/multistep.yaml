# A small 3:1 hybrid learns multi-step math from scratch, on one GPU, with no download.
# scripts/compare_twins.py trains it beside its all-MLA twin. See docs/twins.md.
steps: 60

model:
  config:
    hidden_size: 512
    intermediate_size: 1536
    num_hidden_layers: 4
    layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
    linear_num_heads: 4
    linear_head_dim: 128
    num_attention_heads: 8
    kv_lora_rank: 256
    qk_nope_head_dim: 64
    qk_rope_head_dim: 64
    v_head_dim: 64
    num_experts: 8
    num_experts_per_token: 2
    moe_intermediate_size: 384

data:
  train: multistep
  instruction: ""
  # The sets share no problem, but they do share their wording, which would look like a leak.
  decontaminate: false

# A fixed length, so that both twins see the same data. Its problems are shorter than most of RL's.
warm_start:
  data: multistep_easy
  steps: 1500
  batch_size: 128
  learning_rate: 4.0e-4

rollout:
  prompts: 128
  samples: 8
  max_new_tokens: 512
  max_batch: 1024

optimizer:
  learning_rate: 2.0e-5
  warmup_steps: 5
  schedule: linear

learner:
  micro_batch_tokens: 32768

eval:
  benchmarks: [multistep_test, multistep_hard]
  samples: 8
  every: 10

checkpoint:
  every: 20
  keep: 1
