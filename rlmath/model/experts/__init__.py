"""The formats in which routed experts are stored. Internal."""

import math
from typing import Any

from rlmath.kernels.experts import Stored
from rlmath.model.experts.format import STACKS, ExpertFormat, stack_shape
from rlmath.model.experts.fp8 import Fp8Experts
from rlmath.model.experts.int4 import Int4Experts

UNPACKED, INT4_EXPERTS = ExpertFormat(), Int4Experts()
# The largest first.
FORMATS = {each.name: each for each in (UNPACKED, Fp8Experts(), INT4_EXPERTS)}


def routed_experts(model: Any) -> dict[str, Any]:
    """The modules that hold a model's routed experts, by name."""
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def experts_in_a_layer(model: Any) -> int:
    return min((experts.num_experts for experts in routed_experts(model).values()), default=0)


def count_routed(model: Any) -> int:
    return sum(sum(stack_sizes(experts)) for experts in routed_experts(model).values())


def stack_sizes(experts: Any) -> list[int]:
    """In weights, however they are packed."""
    return [math.prod(stack_shape(experts, stack)) for stack in STACKS]


def format_of(experts: Any) -> ExpertFormat:
    return getattr(experts, "format", UNPACKED)


def matrices(experts: Any) -> list[Stored]:
    return [format_of(experts).matrices(experts, stack) for stack in STACKS]
