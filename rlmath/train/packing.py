"""Splits rollouts into micro-batches under a token budget."""

from collections.abc import Sequence


def split_by_tokens(lengths: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    """Groups indices, like lengths together. A sequence longer than the budget goes alone.

    With `padded`, each sequence costs as much as the longest one beside it.
    """
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        cost = lengths[batches[-1][0]] if padded and batches else lengths[index]
        if cost > room:
            batches.append([])
            room, cost = budget, lengths[index]
        batches[-1].append(index)
        room -= cost
    return batches
