"""Adapts the KL coefficient and the number of updates to the policy's entropy.

The Kimi Linear paper adapts both, and does not say how. This rule is rlmath's own.
"""

from dataclasses import dataclass

KL_FACTOR = 1.5
MAX_KL_GROWTH = 100


@dataclass(frozen=True)
class Caution:
    """How far training is being held back. Level 0 is the recipe as written."""

    level: int = 0
    first_entropy: float | None = None

    def kl_coef(self, base: float) -> float:
        return base * KL_FACTOR**self.level

    def epochs(self, base: int) -> int:
        return max(1, base - self.level)

    def after(self, entropy: float, floor: float) -> "Caution":
        """One level up while entropy is under `floor` times its first value, and otherwise one down."""
        first = entropy if self.first_entropy is None else self.first_entropy
        level = self.level + 1 if entropy < floor * first else max(0, self.level - 1)
        return Caution(level if KL_FACTOR**level <= MAX_KL_GROWTH else self.level, first)
