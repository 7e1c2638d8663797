# LoRA on Ling 3.0 Tiny, a 7.9B hybrid of KDA and MLA like Kimi Linear, for one 24 GB card such as an RTX 4090.
# Its settings ran on an H200 held to 22 GiB, with random weights. kimi-linear-48b-lora explains the shared ones.
steps: 300

model:
  path: inclusionAI/Ling-3.0-tiny
  experts: int4
  lora: {rank: 16, alpha: 32}

data:
  train: math_train
  max_prompt_tokens: 1024
  drop_long_prompts: true

rollout:
  prompts: 16
  samples: 8
  max_new_tokens: 4096
  max_lag: 2

algorithm:
  average: token

optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10

learner:
  micro_batch_tokens: 8192

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  benchmarks: [math500, {source: aime_2025, samples: 4}]
  every: 50

checkpoint:
  every: 5
  keep: 3
