# The whole pipeline on real math, on one GPU in minutes: a small Kimi Linear, from scratch.
# It is for trying out rewards and settings. A model this small scores near zero on the benchmarks.
steps: 100

model:
  tokenizer: moonshotai/Kimi-Linear-48B-A3B-Instruct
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
  train: math_train
  max_prompt_tokens: 512
  drop_long_prompts: true

warm_start:
  data: [math_train, gsm8k_train]
  steps: 600
  batch_size: 64
  learning_rate: 1.0e-3
  max_tokens: 1024

rollout:
  prompts: 32
  samples: 8
  max_new_tokens: 256

algorithm:
  kl_coef: 0.01

optimizer:
  learning_rate: 2.0e-5

learner:
  micro_batch_tokens: 32768

rewards:
  - function: rlmath.rewards.accuracy:accuracy
  # Right answers are rare at this size, so most of the signal is for giving an answer at all.
  - function: rlmath.rewards.format:boxed
    weight: 0.1

eval:
  benchmarks: [math500, {source: aime_2025, samples: 8}]
  every: 25
