"""Times the KDA decoding kernel against fla's fastest setting, at the released model's shape."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

from rlmath.kernels import kda_step

LAYERS, HEADS, DIM = 20, 32, 128
BATCHES = (1, 16, 64, 256)


def microseconds(step: Callable[[int, int], object], period: int) -> float:
    """The median time of `step(layer, age)` in a CUDA graph that covers a whole cycle of write-backs."""

    def cycle() -> None:
        for age in range(period):
            for layer in range(LAYERS):
                step(layer, age)

    cycle()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cycle()
    times = []
    for _ in range(25):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return 1000 * statistics.median(times) / (period * LAYERS)


def compare(batch: int) -> tuple[float, float]:
    """Microseconds a layer: ours, and the better of fla's with and without normalising q and k itself."""
    period = kda_step.JOURNAL_LENGTH + 1
    with torch.device("cuda"):
        qkv = F.normalize(torch.randn(batch, 3, HEADS, DIM), dim=-1).bfloat16()
        log_decay, beta = -0.1 * torch.rand(batch, HEADS, DIM), torch.rand(batch, HEADS)
        our_states = torch.randn(LAYERS, batch, HEADS, DIM, DIM)
        journals = torch.empty(LAYERS, batch, HEADS, kda_step.JOURNAL_LENGTH, 3, DIM)
        slots, ages = torch.arange(batch), torch.arange(period)[:, None].repeat(1, batch)
    their_states = our_states.clone()
    their_inputs = [x[:, None].contiguous() for x in (*qkv.unbind(1), log_decay, beta)]

    def ours(layer: int, age: int) -> torch.Tensor:
        state, journal = our_states[layer], journals[layer]
        return kda_step.kda_step_triton(qkv, log_decay, beta, state, journal, slots, ages[age])

    def theirs(layer: int, age: int, normalize: bool = True) -> torch.Tensor:
        return fused_recurrent_kda_fwd(
            *their_inputs,
            initial_state=their_states[layer],
            inplace_final_state=True,
            state_v_first=True,
            use_qk_l2norm_in_kernel=normalize,
        )[0].squeeze(1)

    for age in range(period):
        torch.testing.assert_close(ours(0, age), theirs(0, age))
    torch.testing.assert_close(our_states[0], their_states[0])
    peer = min(microseconds(partial(theirs, normalize=normalize), period) for normalize in (False, True))
    return microseconds(ours, period), peer


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, µs a layer\nbatch  rlmath     fla  speed-up")
    for batch in BATCHES:
        ours, theirs = compare(batch)
        print(f"{batch:5} {ours:7.1f} {theirs:7.1f} {theirs / ours:8.2f}x")


if __name__ == "__main__":
    main()
