"""The commands. Each imports what it needs when it runs, since torch takes seconds to load."""

import logging
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from rlmath.errors import UserError

app = typer.Typer(
    help="RL fine-tuning of Kimi Linear for math reasoning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or a shipped recipe's name.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="key=value: dotted keys, YAML values.")
    ] = None,
) -> None:
    """Train from a recipe. Training again into the same folder resumes."""
    from rlmath.recipe import load_recipe

    settings = load_recipe(recipe, overrides or [])
    _quiet_libraries()
    from rlmath.train.launch import launch

    launch(settings)


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(help="A hub id, a model folder or a checkpoint.")],
    benchmarks: Annotated[list[str], typer.Argument(help="Known names such as math500, hub ids or files.")],
    samples: Annotated[int, typer.Option(min=1, help="Samples a problem.")] = 1,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N problems of each.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="By default 4096, if the model has room.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path | None, typer.Option(help="By default a new runs/eval-N.")] = None,
) -> None:
    """Score a model on benchmarks."""
    _quiet_libraries()
    from rlmath.config import BenchmarkSpec, EvalSpec
    from rlmath.evaluation.command import evaluate_model

    spec = EvalSpec(
        benchmarks=[BenchmarkSpec(source=source) for source in benchmarks],
        samples=samples,
        limit=limit,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
    )
    if summary := evaluate_model(model, spec, seed, out):
        print(summary)


@app.command()
def export(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint or a model folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
) -> None:
    """Merge any adapter, and write the model in the released checkpoint's layout."""
    _quiet_libraries()
    from rlmath.train.export import export

    print(export(checkpoint, folder))


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="Rows of gold and response, and optionally question.")],
    lenient: Annotated[bool, typer.Option("--lenient", help="Also take answers that are not boxed.")] = False,
) -> None:
    """Grade responses with the verifier."""
    from rlmath.grading import grade_file

    print(grade_file(file, lenient))


def _quiet_libraries() -> None:
    """Silences remarks that do not apply to rlmath, and bars that would break up the progress display."""
    warnings.filterwarnings("ignore", message="Triton is not supported on current platform")
    warnings.filterwarnings("ignore", message="`rope_scaling` is deprecated")
    import huggingface_hub.utils
    import transformers.utils.logging

    # An unreachable hub ends in one message of ours, after a dozen of these.
    retries = re.compile("thrown while requesting|^Retrying in")
    logging.getLogger("huggingface_hub.utils._http").addFilter(
        lambda line: not retries.search(line.getMessage())
    )
    transformers.utils.logging.disable_progress_bar()
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        huggingface_hub.utils.enable_progress_bars()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress display redirects it.
        print(record.getMessage(), file=sys.stderr)


def main() -> None:
    logger = logging.getLogger("rlmath")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        app(prog_name="rlmath")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"Error: {error.filename}: {error.strerror}.")
