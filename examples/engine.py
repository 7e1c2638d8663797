"""The engine and the verifier, with no trainer: python examples/engine.py runs/quickstart/model"""

import sys

from rlmath.engine import Engine
from rlmath.verify import verify

golds = {"12+34=": "46", "58+67=": "125"}
engine = Engine(sys.argv[1])
groups = engine.generate(list(golds), samples=4, max_new_tokens=8, seed=0)
for (problem, gold), group in zip(golds.items(), groups, strict=True):
    for completion in group:
        verdict = verify(response=completion.text, gold=gold, question=problem)
        print(problem, repr(completion.text), f"log-prob {sum(completion.logprobs):.2f}", verdict.reason)
