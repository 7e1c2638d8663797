# LoRA on the released Instruct checkpoint, for one H200 (141 GB).
# The settings follow published practice. They have not been tuned on the real weights.
steps: 300

model:
  path: moonshotai/Kimi-Linear-48B-A3B-Instruct
  lora:
    # One reward a rollout carries few bits, so rank matters little; which layers adapt matters more.
    rank: 16
    alpha: 32
    # Attention, the dense layer and the shared experts. The routed experts, 96% of the weights, stay frozen.
    targets: [q_proj, k_proj, v_proj, kv_b_proj, o_proj, gate_proj, up_proj, down_proj]

data:
  # Competition problems with integer answers: hard enough for this model, and nothing to guess.
  # It overlaps MATH-500. Decontamination removes those problems.
  train: dapo_math
  max_prompt_tokens: 1024
  drop_long_prompts: true

rollout:
  # A decoding step reads nearly every expert whatever the batch, so a large batch is the cheap one.
  prompts: 32
  samples: 8
  # Watch length/truncated: a rollout that is cut off scores zero, which teaches haste.
  max_new_tokens: 8192
  # The batch stays full while stragglers finish. 0 gives strictly on-policy steps.
  max_lag: 4

algorithm:
  # Every token counts alike, so a long wrong answer is not discounted.
  average: token
  # GRPO's other defaults stay: one update a batch and no KL term, so a single forward and backward pass.

optimizer:
  # Ten times the rate that is usual for full fine-tuning, as LoRA needs.
  learning_rate: 1.0e-5
  warmup_steps: 10

learner:
  # Larger ones recompute more, and smaller ones give each expert too few rows. With 4-bit experts, try 32768.
  micro_batch_tokens: 16384

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  # About as many rollouts as four steps, so a seventh of the sampling.
  benchmarks: [math500, {source: aime_2025, samples: 16}]
  every: 25

checkpoint:
  # An adapter is small, and a step is minutes of GPU time.
  every: 2
  keep: 3
