# A small 3:1 hybrid learns multi-step math from scratch, on one GPU, with no download.
# scripts/compare_twins.py trains it beside its all-MLA twin. The RL settings are not yet shown to gain.
steps: 150

model:
  config:
    hidden_size: 512
    intermediate_size: 1536
    num_hidden_layers: 8
    layer_types: [linear_attention, linear_attention, linear_attention, full_attention,
                  linear_attention, linear_attention, linear_attention, full_attention]
    linear_num_heads: 4
    linear_head_dim: 128
    num_attention_heads: 4
    kv_lora_rank: 256
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    num_experts: 8
    num_experts_per_token: 2
    moe_intermediate_size: 256

data:
  train: multistep
  instruction: ""
  # The sets share no problem, but they do share their wording, which would look like a leak.
  decontaminate: false

# A fixed length, so that both twins see the same data. It leaves the hybrid at about 40%.
warm_start:
  data: multistep
  steps: 500
  batch_size: 64
  learning_rate: 1.0e-3

rollout:
  prompts: 64
  samples: 8
  max_new_tokens: 512

optimizer:
  # One wrong byte in 200 loses the answer: with no warm-up, accuracy sags at 5e-5 and collapses at 2e-4.
  learning_rate: 1.5e-5
  warmup_steps: 15
  schedule: linear

learner:
  micro_batch_tokens: 32768

eval:
  benchmarks: [multistep_test, multistep_hard]
  samples: 8
  every: 25

checkpoint:
  every: 25
  keep: 1
