from pathlib import Path

import pytest

from rlmath.verify import verify


def cases():
    for line in Path(__file__).with_name("cases.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            kind = line.strip("[]")
        elif line.startswith(("+ ", "- ")):
            gold, answer, question = [*line[2:].split(" ;; "), None][:3]
            yield pytest.param(gold, answer, question, line[0] == "+", id=f"{kind}: {line}")


@pytest.mark.parametrize(("gold", "answer", "question", "is_correct"), list(cases()))
def test_boxed_answer(gold, answer, question, is_correct):
    verdict = verify(response=rf"So it is $\boxed{{{answer}}}$.", gold=gold, question=question)
    assert verdict.correct == is_correct, verdict
