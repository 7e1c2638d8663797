"""`rlmath eval`: one model on some benchmarks."""

import itertools
from pathlib import Path

import torch
from accelerate import PartialState

from rlmath.config import DEFAULT_INSTRUCTION, EvalSpec, ModelSpec
from rlmath.errors import UserError
from rlmath.evaluation.benchmarks import evaluate, load_benchmarks
from rlmath.evaluation.results import read_results, write_results
from rlmath.evaluation.summary import describe
from rlmath.model.memory import explain_out_of_memory
from rlmath.model.policy import check_loadable, load_policy, resolve_dtype
from rlmath.model.source import resolve_model
from rlmath.model.threads import threads_for
from rlmath.rollout import make_sampler
from rlmath.rollout.interface import SamplingParams

DEFAULT_MAX_NEW_TOKENS = 4096


def evaluate_model(model: str, spec: EvalSpec, seed: int, out: Path | None) -> str:
    """Returns the summary to print, which is empty on all processes but the first."""
    state = PartialState(cpu=not torch.cuda.is_available())
    dtype = resolve_dtype("auto", state.device)
    source = resolve_model(ModelSpec(path=model))
    instruction = source.manifest.instruction if source.manifest else DEFAULT_INSTRUCTION
    half_the_context = (source.context_length or 2 * DEFAULT_MAX_NEW_TOKENS) // 2
    max_new_tokens = spec.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, half_the_context)
    benchmarks = load_benchmarks(spec, source, instruction, max_new_tokens, "--max-new-tokens")
    check_loadable(source, None, dtype, state.device, train=False)

    folder = out or next(path for n in itertools.count(1) if not (path := Path(f"runs/eval-{n}")).exists())
    for entry in spec.benchmarks:
        if any(Path(entry.source).resolve() == (folder / f"{b.name}.jsonl").resolve() for b in benchmarks):
            raise UserError(f"The graded samples would overwrite {entry.source}. Choose another --out.")
    if state.is_main_process:
        # An unusable folder should fail before the sampling, not after it.
        folder.mkdir(parents=True, exist_ok=True)
        read_results(folder)

    sampler = make_sampler(load_policy(source, None, dtype, state.device, train=False))
    params = SamplingParams(max_new_tokens, spec.temperature)
    with threads_for(source.config), explain_out_of_memory("Lower --max-new-tokens."):
        graded = evaluate(sampler, source.tokenizer, benchmarks, params, seed)
    if not state.is_main_process:
        return ""
    lines = [describe(name, summary) for name, summary in write_results(graded, params, folder).items()]
    return "\n".join([*lines, f"Brackets hold 95% intervals. Results are in {folder}"])
