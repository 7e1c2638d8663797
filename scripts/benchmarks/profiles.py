"""Where a GPU's time goes, by the kind of kernel."""

import re
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.setup import Row

# A kernel is of the first kind that its name matches.
KINDS = {
    "experts": r"GroupProblemShape|grouped|_project_kernel",
    "widening": r"_widen_kernel|_dequantize_kernel",
    "mixer_steps": r"_step_kernel|_merge_kernel",
    "kda": r"chunk_|l2norm|recompute_w_u|kda_",
    "attention": r"flash|sdpa|cudnn|fmha",
    "dense_products": r"nvjet|gemm|cublas|cutlass",
    "torch_elementwise": r"at::|at_cuda|Memcpy|Memset",
    "our_elementwise": r"",
}


def kernel_times(work: Callable[[], object]) -> list[tuple[str, float]]:
    """Each launch's name and milliseconds."""
    if not torch.cuda.is_available():
        return []
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    events = recorded.profiler.kineto_results.events()
    return [(e.name(), e.duration_ns() / 1e6) for e in events if e.device_type() == DeviceType.CUDA]


def by_kind(launches: list[tuple[str, float]], repeats: int = 1) -> Row:
    totals: Row = {}
    for name, milliseconds in launches:
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))
        totals[f"{kind}_ms"] = totals.get(f"{kind}_ms", 0) + milliseconds / repeats
    return {"launches": len(launches) // repeats} | dict(sorted(totals.items()))
