"""Measures rlmath at a released shape, with random weights and no download. See docs/performance.md."""

import argparse
import json
import os
import pkgutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.shapes import SHAPES, SMALL_CARD_RECIPES

HEADLINE = "kimi-linear-48b"
PARTS = {
    "short": "streaming:short",
    "short-sync": "streaming:short_without_lag",
    "wide": "streaming:short_and_wide",
    "long": "streaming:long",
    "long-sync": "streaming:long_without_lag",
    "small-card": "streaming:long_on_a_small_card",
    "fits": "streaming:fits_a_small_card",
    "update": "learning:run",
    "kda": "kda:run",
    "decode": "decoding:against_the_floor",
    "context": "decoding:against_context",
    "step": "steps:ours",
    "trl": "stock:run",
    "tail": "long_tail:run",
    "parity": "parity:run",
    "flat": "steps:memory_over_time",
    "many": "steps:many_long_rollouts",
    "full-of-8": "one_rank:full_of_8",
    "full-of-16": "one_rank:full_of_16",
    "lora-of-8": "one_rank:lora_of_8",
    "lora-of-2": "one_rank:lora_of_2",
    "longest": "steps:longest_rollouts",
}


def run_part(part: str, out: Path, tiny: bool, experts: str, shape: str, memory: float | None = None) -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    from benchmarks.plot import plot_context
    from benchmarks.setup import Setup, cap_memory
    from rlmath.model.memory import prefer_growing_segments

    prefer_growing_segments()
    out = out.expanduser()
    out.parent.mkdir(parents=True, exist_ok=True)
    rows, withheld = [], cap_memory(memory) if memory else torch.empty(0)
    for row in pkgutil.resolve_name(f"benchmarks.{PARTS[part]}")(Setup(tiny, experts, shape)):
        if "peak_gib" in row:
            row["peak_gib"] -= withheld.nbytes / 2**30
        print(part, {key: round(x, 4) if isinstance(x, float) else x for key, x in row.items()}, flush=True)
        rows.append(row)
    results = json.loads(out.read_text()) if out.exists() else {}
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    label = [part, *(x for x in (shape, experts) if x not in (HEADLINE, "bf16")), *["tiny"] * tiny]
    label += [f"in {memory:g} GiB"] if memory else []
    label += [f"with {product}"] if (product := os.environ.get("RLMATH_GROUPED_GEMM")) else []
    versions = {name: version(name) for name in ("torch", "triton", "fla-core", "transformers", "trl")}
    results.setdefault(card, {})[" ".join(label)] = {"versions": versions, "rows": rows}
    out.write_text(json.dumps(results, indent=2) + "\n")
    if part == "context":
        plot_context(rows, card, out.with_name(f"{'-'.join(label)}.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"), help="results are added to it")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--experts", choices=["bf16", "fp8", "int4"], default="bf16", help="their format")
    formats.add_argument("--fp8", action="store_const", const="fp8", dest="experts", help="--experts fp8")
    parser.add_argument("--shape", choices=SHAPES, default=HEADLINE)
    parser.add_argument("--memory", type=float, metavar="GIB", help="use no more of the GPU than this")
    parser.add_argument("--tiny", action="store_true", help="a dry run, which also works on a CPU")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("this needs a GPU, or --tiny")
    if arguments.memory is not None:
        card = torch.cuda.get_device_properties().total_memory / 2**30 if torch.cuda.is_available() else 0
        if not 1 <= arguments.memory <= card:
            parser.error(f"--memory must be from 1 to what the GPU has, which is {card:.1f} GiB")
    if arguments.experts != "bf16" and "trl" in arguments.parts:
        parser.error("trl runs the stock model, which has no packed experts")
    if arguments.shape != HEADLINE and {"kda", "context"} & set(arguments.parts):
        parser.error(f"kda and context are for {HEADLINE}")
    if arguments.shape not in SMALL_CARD_RECIPES and {"small-card", "fits"} & set(arguments.parts):
        parser.error(f"small-card and fits are for {' and '.join(SMALL_CARD_RECIPES)}")
    if len(arguments.parts) == 1:
        settings = arguments.tiny, arguments.experts, arguments.shape, arguments.memory
        return run_part(arguments.parts[0], arguments.out, *settings)
    # A process for each part, so that each starts with an empty GPU.
    flags = [f"--out={arguments.out}", f"--experts={arguments.experts}", f"--shape={arguments.shape}"]
    flags += ["--tiny"] * arguments.tiny + [f"--memory={arguments.memory}"] * bool(arguments.memory)
    runs = [subprocess.run([sys.executable, __file__, part, *flags]) for part in arguments.parts]
    sys.exit(max(abs(run.returncode) for run in runs))


if __name__ == "__main__":
    main()
