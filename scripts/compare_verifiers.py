"""Runs rlmath's verifier beside Math-Verify, and prints the tables in docs/verifier.md.

    pip install math-verify==0.9.0
    python scripts/compare_verifiers.py DATA [--pairs]

DATA holds verifier/*.jsonl (gold, response, correct and perhaps question) and benchmarks/math500.jsonl.
Each measurement has a new process, pinned to one core where the system allows, so no cache is warm.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Row = dict[str, Any]

VERIFIERS = ("Math-Verify", "rlmath")
SETS = ("kinds", "hardverify_math", "omni_math_disputed", "math_cot", "gsm8k_solutions")
MEGABYTE = 2**20
DEGENERATE = {
    "power tower": r"\boxed{9^{9^{9^{9^9}}}}",
    "factorial": r"\boxed{((10^{10})!)!}",
    "root of a huge number": r"\boxed{\sqrt[3]{7^{80000}+2}}",
    "1 MB of one sentence": "Let me check that again. " * (MEGABYTE // 25),
    "1 MB of boxes": r"\boxed{3} or " * (MEGABYTE // 13),
    "1 MB of open braces": r"\boxed" + "{" * MEGABYTE,
    "10,000 nested braces": r"\boxed{" + "{" * 10_000 + "3" + "}" * 10_001,
}


class Measurement(NamedTuple):
    accepted: list[bool]
    seconds: list[float]
    start_up: float
    peak_bytes: int


def math_verify() -> Callable[[Row], bool]:
    from math_verify import parse, verify

    logging.disable()  # it logs the whole text of each output that times out

    def check(row: Row) -> bool:
        is_delimited = re.search(r"(?<!\\)\$|\\[([]", row["gold"])
        return bool(
            verify(parse(row["gold"] if is_delimited else f"${row['gold']}$"), parse(row["response"]))
        )

    return check


def rlmath() -> Callable[[Row], bool]:
    from rlmath.verify import verify

    def check(row: Row) -> bool:
        options = {key: row[key] for key in ("question", "lenient") if key in row}
        return verify(response=row["response"], gold=row["gold"], **options).correct

    return check


def measure(verifier: str, rows: list[Row]) -> Measurement:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    start = time.perf_counter()
    check = rlmath() if verifier == "rlmath" else math_verify()
    check({"gold": "2z", "response": r"\boxed{z+z}"})
    start_up = time.perf_counter() - start
    accepted, seconds = [], []
    for row in rows:
        start = time.perf_counter()
        accepted.append(check(row))
        seconds.append(time.perf_counter() - start)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return Measurement(accepted, seconds, start_up, sum(map(peak_memory, processes)))


def peak_memory(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else process.memory_info().rss


def measure_afresh(verifier: str, rows: list[Row]) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, verifier, rows).result()


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def compare_on_labelled_sets(folder: Path) -> None:
    print_header(
        "Set", "Verifier", "Agrees", "Accepts labelled wrong", "Checks/s", "With start-up", "Slowest"
    )
    for name, verifier in itertools.product(SETS, VERIFIERS):
        rows = [row | {"lenient": name == "gsm8k_solutions"} for row in read_rows(folder / f"{name}.jsonl")]
        result = measure_afresh(verifier, rows)
        outcomes = [(row["correct"], accepted) for row, accepted in zip(rows, result.accepted, strict=True)]
        print_row(
            f"`{name}`",
            verifier,
            f"{sum(label == accepted for label, accepted in outcomes) / len(rows):.1%}",
            f"{outcomes.count((False, True))} of {sum(not label for label, _ in outcomes)}",
            f"{len(rows) / sum(result.seconds):,.0f}",
            f"{len(rows) / (sum(result.seconds) + result.start_up):,.0f}",
            f"{max(result.seconds):.2f} s",
        )


def compare_on_degenerate_output() -> None:
    rows = [{"gold": "5", "response": response} for response in DEGENERATE.values()]
    results = [measure_afresh(verifier, rows) for verifier in VERIFIERS]
    print_header("Output", *VERIFIERS)
    for index, name in enumerate(DEGENERATE):
        print_row(name, *(f"{result.seconds[index]:.2f} s" for result in results))
    print_row("start-up, once", *(f"{result.start_up:.2f} s" for result in results))
    print_row(
        "peak memory of live processes", *(f"{result.peak_bytes / MEGABYTE:.0f} MB" for result in results)
    )


def list_accepted_pairs(path: Path) -> None:
    pairs = list(itertools.permutations(sorted({row["answer"] for row in read_rows(path)}), 2))
    check = rlmath()
    print(f"\nAccepted among {len(pairs):,} ordered pairs of MATH-500's golds:")
    print_header("Answer", "Gold")
    for answer, gold in pairs:
        if check({"gold": gold, "response": rf"\boxed{{{answer}}}"}):
            print_row(f"`{answer}`", f"`{gold}`")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--pairs", action="store_true", help="instead, try MATH-500's golds against each other"
    )
    arguments = parser.parse_args()
    if arguments.pairs:
        list_accepted_pairs(arguments.data / "benchmarks/math500.jsonl")
    else:
        compare_on_labelled_sets(arguments.data / "verifier")
        compare_on_degenerate_output()


if __name__ == "__main__":
    main()
