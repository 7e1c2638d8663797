"""Prints the samples of an eval that Math-Verify would grade otherwise.

pip install math-verify==0.9.0
python examples/second_opinion.py runs/eval-1/math500.jsonl
"""

import json
import sys
from pathlib import Path

import math_verify

from rlmath.verify import verify

for file in sys.argv[1:]:
    samples = [json.loads(line) for line in Path(file).read_bytes().splitlines()]
    ours = theirs = 0
    for sample in samples:
        verdict = verify(response=sample["response"], gold=sample["gold"], question=sample["question"])
        parsed = math_verify.parse(sample["response"])
        accepted = math_verify.verify(math_verify.parse(f"${sample['gold']}$"), parsed)
        ours, theirs = ours + verdict.correct, theirs + accepted
        if accepted != verdict.correct:
            print(json.dumps(sample | {"reason": verdict.reason, "math_verify": str(parsed)}))
    print(f"{file}: of {len(samples)}, rlmath accepts {ours} and Math-Verify {theirs}", file=sys.stderr)
