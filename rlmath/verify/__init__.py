"""Decides whether a response gives the gold answer. `docs/verifier.md` states the policy.

In the caller's process: check -> extract -> notation, then plain numbers are compared at once.
In a worker: judge -> tokens -> reading and parser -> compare -> effort.
"""

from rlmath.verify.check import verify
from rlmath.verify.extract import final_box
from rlmath.verify.verdict import Reason, Verdict

__all__ = ["Reason", "Verdict", "final_box", "verify"]
