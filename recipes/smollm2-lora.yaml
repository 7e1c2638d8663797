# A pretrained model, LoRA and GRPO on a CPU: SmolLM2-135M-Instruct gets better at two-digit addition.
steps: 40

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}

data:
  train: arithmetic
  instruction: ""

# The model never boxes an answer, so RL would see no reward. A few supervised steps teach it the box.
warm_start:
  data: arithmetic
  steps: 40
  batch_size: 8
  learning_rate: 1.0e-3
  stop_at_probability: 0.1

rollout:
  prompts: 8
  samples: 4
  max_new_tokens: 10

optimizer:
  learning_rate: 2.0e-4
  schedule: linear

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  benchmarks: arithmetic_test
  limit: 300
  every: 20

checkpoint:
  every: 10
