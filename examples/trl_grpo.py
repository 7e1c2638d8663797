"""Stock TRL with our engine and our verifier: python examples/trl_grpo.py runs/quickstart/model [STEPS]"""

import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rlmath.rewards import accuracy
from rlmath.trl import rollout_func

sums = [(f"{a}+{b}=", str(a + b)) for a in range(10, 100) for b in range(10, 100)]
rows = [{"prompt": [{"role": "user", "content": problem}], "answer": answer} for problem, answer in sums]

trainer = GRPOTrainer(
    model=sys.argv[1],
    train_dataset=Dataset.from_list(rows),
    rollout_func=rollout_func,
    reward_funcs=accuracy.accuracy,
    args=GRPOConfig(
        output_dir="runs/trl",
        max_steps=int(sys.argv[2]) if len(sys.argv) > 2 else 20,
        per_device_train_batch_size=32,
        max_completion_length=8,
        learning_rate=1e-4,
        bf16=torch.cuda.is_available(),
    ),
)
trainer.train()
