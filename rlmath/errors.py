"""Mistakes that the user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Names a cause and its fix. The command line prints it without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{closest[0]}'?" if closest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
