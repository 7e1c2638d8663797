"""Finds the final answer in a response."""

import re


def last_boxed(text: str) -> str | None:
    """The content of the last complete box."""
    for opening in reversed(list(re.finditer(r"\\boxed\{", text))):
        depth = 1
        for end in range(opening.end(), len(text)):
            depth += (text[end] == "{") - (text[end] == "}")
            if depth == 0:
                return text[opening.end() : end].strip()
    return None


def final_box(response: str) -> str | None:
    """The content of the last complete box outside reasoning tags."""
    return last_boxed(response.rpartition("</think>")[2].partition("<think>")[0]) or None
