"""Mistakes that the user can fix."""

import difflib
import re
from collections.abc import Iterable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Names a cause and its fix. The command line prints it without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{closest[0]}'?" if closest else ""


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    # A colon leaves the cause to the next line.
    return " ".join(line.strip() for line in lines[: 1 + lines[0].endswith(":")])
