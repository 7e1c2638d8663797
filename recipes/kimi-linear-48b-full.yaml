# Full fine-tuning of the released Instruct checkpoint, for one machine of 8 H200s:
#
#   accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m rlmath train kimi-linear-48b-full
#
# It has not been run on several GPUs. docs/scaling.md says what has, and what other numbers of GPUs need.
# A checkpoint takes 549 GiB of disk.
steps: 300

model:
  path: moonshotai/Kimi-Linear-48B-A3B-Instruct

data:
  train: dapo_math
  max_prompt_tokens: 1024
  drop_long_prompts: true

rollout:
  prompts: 128
  samples: 8
  max_new_tokens: 8192
  # A step has 128 sequences for each GPU, and later steps' prompts fill the rest of its batch.
  max_lag: 4

algorithm:
  average: token
  # With no KL term there is no reference model to hold.
  kl_coef: 0

optimizer:
  learning_rate: 1.0e-6
  warmup_steps: 10

learner:
  # Each micro-batch gathers and casts the weights anew, so a large one is the cheap one.
  micro_batch_tokens: 32768
  activation_checkpointing: true

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  benchmarks: [math500, {source: aime_2025, samples: 16}]
  every: 25

checkpoint:
  every: 25
  keep: 2
