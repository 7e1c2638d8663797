"""The commands, a file each. Each imports what it needs when it runs, since torch takes seconds to load."""

import io
import logging
import os
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext

import typer

from rlmath.cli import data, evaluate, export, grade, init, plan, probe, report, train
from rlmath.errors import UserError, printable

app = typer.Typer(
    help="RL fine-tuning of Kimi Linear for math reasoning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would be most of the time that --help takes
)
app.command()(train.train)
app.command(short_help="Check a recipe, and estimate its memory and time.")(plan.plan)
app.command("eval")(evaluate.evaluate)
app.command()(data.data)
app.command()(report.report)
app.command()(init.init)
app.command(short_help="Merge any adapter, and write the released layout.")(export.export)
app.command()(grade.grade)
app.command(short_help="Compare KDA, GDN and Mamba2 on memory tasks.")(probe.probe)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress display redirects it.
        print(printable(record.getMessage()), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a problem may have symbols that the locale lacks
    logger = logging.getLogger("rlmath")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with _among_other_processes(logger.handlers[0]):
            app(prog_name="rlmath")
    except Exception as error:
        sys.exit(printable(_explain(error)))
    except SystemExit as stop:
        for note in _notes(stop):
            logger.warning(note)
        raise


def _among_other_processes(console: logging.Handler) -> AbstractContextManager[None]:
    """torchrun and `accelerate launch` lend their workers a store, through which they share one message."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ["WORLD_SIZE"] == "1":
        return nullcontext()
    from rlmath.parallel.watch import Watch

    watch = Watch(_explain)
    console.addFilter(lambda _: watch.is_calm())
    return watch.reporting()


def _explain(error: BaseException) -> str:
    """A user's mistake in a line or two, after any traceback through their code. Other errors in full."""
    is_about_a_file = isinstance(error, OSError) and error.filename is not None
    if os.environ.get("RLMATH_DEBUG", "") not in ("", "0") or not (
        isinstance(error, UserError) or is_about_a_file
    ):
        return "".join(traceback.format_exception(error)).rstrip()
    message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else error
    return "\n".join([f"{getattr(error.__cause__, 'user_traceback', '')}Error: {message}", *_notes(error)])


def _notes(error: BaseException | None) -> list[str]:
    """What was saved. An error that rewords another, such as running out of memory, has it from its cause."""
    return [*getattr(error, "__notes__", []), *_notes(error.__cause__)] if error else []
