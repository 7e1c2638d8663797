"""What the verifier makes of gold answers."""

from rlmath.verify import Reason, verify

# Any gold equals itself as text, so it takes another answer to make the verifier parse one.
_UNLIKELY_RESPONSE = "\\boxed{-918273645}"


def is_readable(gold: str) -> bool:
    return verify(response=_UNLIKELY_RESPONSE, gold=gold).reason is not Reason.UNREADABLE_GOLD


def same_answer(first: str, second: str) -> bool:
    # The verifier reads an answer as its gold suggests, so each takes a turn as the gold.
    return first == second or any(
        verify(response=f"\\boxed{{{one}}}", gold=other) for one, other in ((first, second), (second, first))
    )
