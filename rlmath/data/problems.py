"""Finds the problem, the answer and any worked solution in a row, whichever common layout it has."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from rlmath.data.files import Row
from rlmath.errors import UserError
from rlmath.verify.extract import last_boxed

_PROBLEM_COLUMNS = ("problem", "question", "prompt")
_ANSWER_COLUMNS = ("answer", "reward_model", "solution")
_ASKS_FOR_A_FORMAT = re.compile(r"\\boxed\{\s*\}|Answer: \$Answer")


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str
    origin: str
    """Where it came from, for messages."""
    worked_solution: str | None = None
    preamble: list[dict[str, str]] = field(default_factory=list)
    """The messages that the source puts before the problem."""
    columns: Row = field(default_factory=dict)

    def messages(self, instruction: str) -> list[dict[str, str]]:
        needs_instruction = instruction and not _ASKS_FOR_A_FORMAT.search(self.text)
        content = f"{self.text}\n\n{instruction}" if needs_instruction else self.text
        return [*self.preamble, {"role": "user", "content": content}]


def parse_row(row: Row, origin: str) -> Problem | None:
    """None when the problem or the answer is empty."""
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    for choices in (_PROBLEM_COLUMNS, _ANSWER_COLUMNS):
        if not cells.keys() & choices:
            found = ", ".join(map(str, row)) or "none"
            raise UserError(f"{origin} needs a column named {' or '.join(choices)}. Its columns are {found}.")

    text, preamble = _split_prompt(
        next((cells[name] for name in _PROBLEM_COLUMNS if cells.get(name)), ""), origin
    )
    answer, worked_solution = _split_answer(cells)
    if not text or not answer:
        return None
    own = {*_PROBLEM_COLUMNS, "answer", "solution"} - {"question"}
    columns = {
        name: _with_floats(value) for name, value in row.items() if str(name).strip().lower() not in own
    }
    return Problem(text, answer, origin, worked_solution or None, preamble, columns)


def _split_prompt(prompt: Any, origin: str) -> tuple[str, list[dict[str, str]]]:
    if not isinstance(prompt, list):
        return _as_text(prompt), []
    well_formed = all(
        isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in prompt
    )
    if not well_formed or prompt[-1]["role"] != "user":
        raise UserError(
            f"{origin}: a prompt is text, or messages with role and content that end with the user's."
        )
    return prompt[-1]["content"].strip(), prompt[:-1]


def _split_answer(cells: Row) -> tuple[str, str]:
    answer, solution = _as_text(cells.get("answer")), _as_text(cells.get("solution"))
    if not answer and isinstance(cells.get("reward_model"), dict):
        answer = _as_text(cells["reward_model"].get("ground_truth"))
    if "####" in answer:
        # GSM8K: the working, with calculator notes, and then the answer.
        working, _, answer = answer.rpartition("####")
        return answer.strip(), re.sub(r"<<[^<>]*>>", "", working).strip()
    if answer:
        return answer, "" if solution == answer else solution
    if "\\boxed" in solution or "\\fbox" in solution:
        return last_boxed(solution) or "", solution
    # TRL's layout has the bare answer under `solution`. Beside an empty answer, it is only prose.
    return ("", solution) if "answer" in cells else (solution, "")


def _as_text(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f")
    return str(value).strip()


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value
