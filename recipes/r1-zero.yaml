# DeepSeek-R1-Zero's way (DeepSeek-AI 2025): RL straight on a base model, with no warm start and no chat template.
# It is sized as kimi-linear-48b-lora is, for one H200, and has not been run on the real weights.
steps: 300

model:
  path: moonshotai/Kimi-Linear-48B-A3B-Base
  chat_template: none
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, kv_b_proj, o_proj, gate_proj, up_proj, down_proj]

data:
  train: math_train
  drop_long_prompts: true
  # The paper's layout, in other words. The verifier reads what the answer tags hold, boxed or not.
  template: |-
    Below, a User poses a math problem and an Assistant solves it. The Assistant works the problem out between <think> and </think>, and then gives only the final answer between <answer> and </answer>, like this: <think> working </think> <answer> final answer </answer>
    User: {problem}
    Assistant:
  # A reply that never closes this tag earns nothing, so no separate reward for the format is needed.
  prefill: " <think>"

rollout:
  prompts: 32
  samples: 8
  max_new_tokens: 4096
  # A base model would go on to make up the User's next problem.
  stop: ["</answer>", "\nUser:"]
  max_lag: 4

algorithm:
  average: token

optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10

learner:
  micro_batch_tokens: 16384

rewards:
  - function: rlmath.rewards.accuracy:accuracy

eval:
  benchmarks: [math500, {source: aime_2025, samples: 16}]
  every: 25

checkpoint:
  every: 2
  keep: 3
