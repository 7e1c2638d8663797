# LoRA on the released Instruct checkpoint with 4-bit experts, for one 48 GB card such as an L40S or an A6000.
# docs/experts.md says how much of it has been run. kimi-linear-48b-lora explains the shared settings.
steps: 300

model:
  # A compressed-tensors checkpoint of the same model loads too, and is a third of the download.
  path: moonshotai/Kimi-Linear-48B-A3B-Instruct
  experts: int4
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, kv_b_proj, o_proj, gate_proj, up_proj, down_proj]

data:
  train: dapo_math
  max_prompt_tokens: 1024
  drop_long_prompts: true

rollout:
  # Memory holds about a hundred rollouts at once.
  prompts: 16
  samples: 8
  max_new_tokens: 8192
  max_lag: 1

algorithm:
  average: token

optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10

learner:
  # The longest prompt with the longest rollout.
  micro_batch_tokens: 9216

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  benchmarks: [math500, {source: aime_2025, samples: 4}]
  every: 50

checkpoint:
  every: 1
  keep: 3
