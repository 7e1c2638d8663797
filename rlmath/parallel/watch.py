"""A command's side of a failure among several processes: all stop, and one of them tells the user."""

import json
import mmap
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from torch.distributed import DistError

from rlmath.errors import UserError
from rlmath.parallel import sentinel
from rlmath.parallel.board import Board, Failure

# The exit code with which Typer refuses a command line, having said why.
USAGE = 2


class FailedElsewhere(UserError):
    """Another process's failure, as this one heard of it."""

    def __init__(self, failure: Failure, was_requested: bool) -> None:
        super().__init__(f"Process {failure.rank} failed: {failure.cause}")
        self.failure, self.was_requested = failure, was_requested


class Abandoned(KeyboardInterrupt):
    """Ends work that another's failure has made pointless. Like Ctrl-C, it passes through a reward."""


class Watch:
    current: ClassVar["Watch | None"] = None
    """There is none in a single process, or in a user's script, whose exit is not ours to force."""

    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        told = mmap.mmap(-1, 1)
        self._pipe, self._explain = sentinel.start_sentinel(told), explain
        self._board, self.may_abandon = Board(told), False
        self.is_postponing = self.is_overdue = False
        signal.signal(sentinel.ABANDON, lambda *_: self._abandon())
        Watch.current = self

    def post(self, error: BaseException) -> None:
        """Starts the time within which the others must stop."""
        with suppress(DistError):
            if not (is_requested_stop(error) or self._board.is_told()):
                self._board.post(Failure(self._board.rank, self._explain(error)))

    def withdraw(self) -> None:
        """The processes have met since the failure, and saving together takes as long as it takes."""
        with suppress(DistError):
            self._board.withdraw()

    def is_calm(self) -> bool:
        with suppress(DistError):
            return not (self._board.is_told() or self._board.failure())
        return False

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """A failure leaves the block as a bare exit, once some process has told of it."""
        try:
            yield
        except BaseException as error:
            if is_requested_stop(error) or (isinstance(error, SystemExit) and error.code in (None, 0, USAGE)):
                raise
            if isinstance(error, FailedElsewhere) and error.was_requested:
                # A signal stopped the other process. Only the notes of what was saved are worth printing.
                raise SystemExit(1) from error
            own = Failure(self._board.rank, self._explain(error))
            self._report(error.failure if isinstance(error, FailedElsewhere) else own)
            raise SystemExit(1) from None
        finally:
            with suppress(BrokenPipeError):
                os.write(self._pipe, b".")

    def _report(self, failure: Failure) -> None:
        """The process that failed first knows the most, so the others speak only if it does not."""
        board, noticed, first = self._board, time.time(), failure
        with suppress(DistError):
            if board.is_told():
                return
            first = board.post(failure)
            # This may be only the broken connection to a killed process, whose sentinel must speak first.
            patience = 5 * sentinel.POLL_SECONDS if first.rank == board.rank else sentinel.EXIT_SECONDS
            while not board.is_told() and time.time() < noticed + patience:
                time.sleep(sentinel.POLL_SECONDS / 4)
        if board.tell_once(failure if first.rank == failure.rank else first) and first.rank == board.rank:
            _point_to(board.heading(first), noticed)

    def _abandon(self) -> None:
        self.is_overdue = self.may_abandon and self.is_postponing
        if self.may_abandon and not self.is_postponing:
            self.may_abandon = False
            raise Abandoned


@contextmanager
def abandonable() -> Iterator[None]:
    """The block may raise `Abandoned` at any point."""
    if (watch := Watch.current) is None:
        yield
        return
    try:
        watch.may_abandon = True
        yield
    finally:
        watch.may_abandon = watch.is_overdue = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that other processes wait on. What would have abandoned it raises as the next such begins."""
    if (watch := Watch.current) is None:
        yield
        return
    if watch.is_overdue:
        watch._abandon()
    try:
        watch.is_postponing = True
        yield
    finally:
        watch.is_postponing = False


def is_requested_stop(error: BaseException) -> bool:
    by_signal = (128 + signal.SIGINT, 128 + signal.SIGTERM)
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code in by_signal)


def _point_to(heading: str, noticed: float) -> None:
    """The launcher ends with a report, in which the earliest of these files is the root cause."""
    message = {"message": f'See "{heading}" above.', "extraInfo": {"timestamp": int(noticed)}}
    with suppress(OSError, KeyError):
        Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": message}))
