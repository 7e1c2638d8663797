# RL on a pretrained all-MLA model. Set model.path. Only the model differs from twins-hybrid.
# Afterwards: rlmath report runs/twins-hybrid runs/twins-mla
steps: 200

model:
  path: your/all-mla-checkpoint
  lora:
    # The layers that KDA and Kimi Linear's MLA have, and the feed-forward ones.
    targets: [q_proj, kv_b_proj, o_proj, gate_proj, up_proj, down_proj]

data:
  train: dapo_math
  drop_long_prompts: true

rollout:
  max_new_tokens: 8192

algorithm:
  average: token

optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10

learner:
  micro_batch_tokens: 16384

eval:
  benchmarks: [math500, {source: aime_2025, samples: 64}]
  every: 25

checkpoint:
  every: 2
