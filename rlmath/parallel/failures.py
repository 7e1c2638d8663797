"""Turns one process's failure into everyone's, so that none is left waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import PartialState
from accelerate.utils import gather_object

from rlmath.errors import UserError, first_line
from rlmath.parallel.board import Failure
from rlmath.parallel.sentinel import LAUNCHER_LOST
from rlmath.parallel.watch import Abandoned, FailedElsewhere, Watch, abandonable, is_requested_stop


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on any process, it raises on all, and they can still act as one afterwards.

    Every process must enter it. Within it, any collective must come before the work that may fail.
    """
    was_abandoned = False
    try:
        with abandonable():
            yield
    except Abandoned:
        was_abandoned = True
    except BaseException as error:
        alert_others(error)
        gist = first_line(error) if isinstance(error, UserError) else f"{error!r:.300}"
        gather_object([(Failure(PartialState().process_index, gist), is_requested_stop(error))])
        _shared(error)
        raise
    if failures := gather_object([None] if was_abandoned else []):
        # Work is abandoned with no process's failure only when the store has gone.
        raise _shared(FailedElsewhere(*next(filter(None, failures), (Failure(0, LAUNCHER_LOST), False))))


def alert_others(error: BaseException) -> None:
    """Call it before a collective that follows a failure. If the others never come to it, all are ended."""
    if Watch.current:
        Watch.current.post(error)


def is_everywhere(error: BaseException) -> bool:
    """Whether every process is known to be handling this failure. If not, a collective would hang."""
    if PartialState().num_processes == 1 or "is_shared" in vars(error):
        return True
    # One process may have reworded it on the way.
    return error.__cause__ is not None and is_everywhere(error.__cause__)


def _shared(error: BaseException) -> BaseException:
    vars(error)["is_shared"] = True
    if Watch.current:
        Watch.current.withdraw()
    return error
