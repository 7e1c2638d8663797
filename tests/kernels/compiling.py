"""Compiles the Triton kernels of a run at a released shape for pretended GPUs, and launches none.

    python -m tests.kernels.compiling sm_86 sm_120

prints each kernel's registers, spills and shared memory. `tests.kernels.cards` does the same for fla's.
"""

import argparse
import json
import multiprocessing
from functools import partial
from itertools import product

from tests.kernels.cards import CARDS, pretend, resources  # isort: skip (it turns the interpreter off)

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from rlmath.kernels import backend
from scripts.benchmarks.shapes import SHAPES

backend.use_triton = lambda device: True

EXPERTS, ACTIVE, HIDDEN, INNER = 256, 8, 2304, 1024
# Tiles and splits depend on the batch.
BATCHES = (1, 16, 256, 384, 1024)


def blank(experts, outputs, inputs):
    """Memory that is never touched costs nothing."""
    from rlmath.kernels.int4 import Int4Matrices

    words = torch.empty(experts, inputs // 128, outputs, 32, dtype=torch.int16)
    return Int4Matrices(words, torch.empty(experts, inputs // 128, outputs, dtype=torch.int64), inputs)


def experts_alone():
    from rlmath.kernels.experts_step import project_pairs
    from rlmath.kernels.grouped_product import grouped_product_triton
    from rlmath.kernels.routing import Routes

    ids, x = torch.empty(1024, ACTIVE, dtype=torch.int32), torch.empty(1024, HIDDEN, dtype=torch.bfloat16)
    gate_up = blank(EXPERTS, 2 * INNER, HIDDEN)
    project_pairs(x, Routes(ids, ids.float(), ids, ids, ids[:EXPERTS]), gate_up, gated=True)
    grouped_product_triton(x, gate_up.widened(x.dtype).mT, ids)


def other_runs():
    """What a 4-bit LoRA run on one GPU leaves out: other formats, fp32, split experts, Hopper's KDA."""
    from rlmath.kernels.fp8 import FP8, Matrices
    from rlmath.kernels.held_experts import held_step
    from rlmath.kernels.kda_fused import FusedKDA
    from rlmath.kernels.logprobs import score_tokens
    from rlmath.kernels.packing import Packing
    from rlmath.kernels.routing import Rule
    from rlmath.kernels.short_conv import short_conv

    empty, held = partial(torch.empty, dtype=torch.bfloat16), range(1, 5)
    shapes = (len(held), 2 * INNER, HIDDEN), (len(held), HIDDEN, INNER)
    formats = [[blank(*shape) for shape in shapes], [Matrices(empty(shape)) for shape in shapes]]
    if torch.cuda.get_device_capability() >= (8, 9):
        formats.append([Matrices(empty(shape, dtype=FP8), torch.empty(shape[:2])) for shape in shapes])
    for stacks, batch in product(formats, (16, 1024)):
        x, logits = empty(batch, HIDDEN), torch.empty(batch, EXPERTS)
        held_step(x, logits, logits[0], Rule(ACTIVE, True, 2.0), held, *stacks, x)
        stacks[0].widened(x.dtype)
    x, logits = torch.empty(1024, HIDDEN), torch.empty(1024, EXPERTS)
    held_step(x, logits, logits[0], Rule(ACTIVE, True, 2.0), held, *formats[0], x)
    x, taps = empty(2, 4096, requires_grad=True), torch.empty(4096, 4, requires_grad=True)
    for unit_dim in (0, 128):
        short_conv(x, taps, Packing([2], x.device), unit_dim).sum().backward()
    if torch.cuda.get_device_capability()[0] == 9:
        q, log_decay = empty(2, 32, 128, requires_grad=True), torch.empty(2, 32, 128)
        for want_state in (True, False):
            output, _ = FusedKDA.apply(
                q, q, q, log_decay, log_decay[..., 0], Packing([2], q.device), 1.0, want_state
            )
        output.sum().backward()
    score_tokens(x[:, :16], empty(8192, 16), torch.zeros(2).long(), 1.0).entropy.sum().backward()


class WithoutProducts(TorchDispatchMode):
    """No value matters, and at these sizes a CPU would take minutes."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
        return operation(*args, **kwargs or {})


def whole_model(shape):
    """A layer of each kind: an update under LoRA, which has the kernels of prefill too, and decoding."""
    from rlmath.kernels import experts
    from rlmath.model.batch import Batch, Demonstration
    from rlmath.model.cache import Cache, Rows
    from rlmath.model.experts import INT4_EXPERTS, routed_experts
    from rlmath.model.experts.format import STACKS, freeze, stack_shape
    from rlmath.model.loading.source import resolve_model
    from rlmath.model.policy import checked_skeleton, make_network
    from rlmath.recipe.schema import LoraSpec, ModelSpec
    from rlmath.rollout.interface import SamplingParams
    from rlmath.rollout.runner import Decoding
    from rlmath.rollout.sampling import sample_tokens

    experts.prefers_triton = lambda x: True
    kinds = ["full_attention" if shape == "qwen3-4b" else "linear_attention", "full_attention"]
    config = SHAPES[shape] | {"vocab_size": 20480, "num_hidden_layers": 2, "layer_types": kinds}
    source = resolve_model(ModelSpec(config=config))
    model = checked_skeleton(source, LoraSpec())
    for name, parameter in model.named_parameters():
        if not (parameter.requires_grad or name.endswith(source.family.fp32_weights)):
            parameter.data = parameter.data.bfloat16()
    model.to_empty(device="cpu")
    for module in routed_experts(model).values():
        module.format = INT4_EXPERTS
        for stack in STACKS:
            freeze(module, stack, blank(*stack_shape(module, stack)))
    network = make_network(model, torch.bfloat16)
    with WithoutProducts():
        network(Batch.pack([Demonstration([1, 2], [3])], network.device)).logprobs.sum().backward()
    with WithoutProducts(), torch.no_grad():
        step = Decoding(network).step
        for batch in BATCHES:
            ones, table = torch.ones(batch, dtype=torch.long), torch.ones(batch, 128, dtype=torch.int32)
            step(ones, Cache(network.memories, 2, 2, torch.empty), Rows(*[ones] * 5, table))
    sample_tokens(torch.empty(1, SHAPES[shape]["vocab_size"]), torch.empty(1, 2).double(), SamplingParams(1))


def compile_for(card, work):
    pretend(card, triton.__version__)
    seen = []

    def run(kernel, *args, **kwargs):
        names = {"card": card, "file": kernel.__module__, "kernel": kernel.__name__}
        seen.append(json.dumps(names | resources(kernel, args, kwargs) | {"shared_limit": CARDS[card][2]}))

    triton.JITFunction.run = run
    work()
    return list(dict.fromkeys(seen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cards", nargs="*", default=list(CARDS))
    choose = partial(parser.add_argument, dest="work", action="store_const")
    choose("--experts-only", const=experts_alone, help="one of each kernel of 4-bit experts")
    choose("--other-runs", const=other_runs, help=other_runs.__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="kimi-linear-48b")
    arguments = parser.parse_args()
    for card in arguments.cards:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            work = arguments.work or partial(whole_model, arguments.shape)
            print(*pool.apply(compile_for, (card, work)), sep="\n", flush=True)
