"""A small process beside each of a launch's, which reports its death and ends it after another's failure.

A thread could do neither: it dies with its process, and waits whenever a library holds the interpreter.
"""

import mmap
import os
import select
import signal
import time
from contextlib import suppress

from torch.distributed import DistError

from rlmath.parallel.board import SILENCE_SECONDS, Board, Failure

POLL_SECONDS = 0.2
# After a failure: when work that is under way is abandoned, and when the processes no longer wait to meet.
ABANDON_SECONDS, MEETING_SECONDS = 3.0, 35.0
# After the user has been told, to close the trackers and write the report.
EXIT_SECONDS = 20.0
# Nothing else uses it, and it is ignored by default.
ABANDON = signal.SIGURG

KILLED = (
    "Error: It was killed, or it crashed. The launcher's report gives the signal. If that is SIGKILL, "
    "the host has most likely run out of memory."
)
SILENT = f"Error: Its machine has not answered for {SILENCE_SECONDS} s."
LAUNCHER_LOST = "Error: Its launcher has ended, or its machine does not answer."


def start_sentinel(told: mmap.mmap) -> int:
    """Returns a pipe. A process writes to it before it exits, or it is reported as killed."""
    (reading, writing), ward = os.pipe(), os.getpid()
    if os.fork():
        os.close(reading)
        return writing
    try:
        os.close(writing)
        _Sentinel(ward, reading, told).watch()
    finally:
        os._exit(0)


class _Sentinel:
    def __init__(self, ward: int, pipe: int, told: mmap.mmap) -> None:
        self.ward, self.pipe, self.expects_end = ward, pipe, False
        # A launcher signals the whole group, and the ward may then take long to save.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "expects_end", True))
        self.board, self.heard = Board(told), (0, time.monotonic())

    def watch(self) -> None:
        with suppress(DistError):
            self._until_told()
        deadline = time.monotonic() + EXIT_SECONDS
        while self._ward_lives():
            if time.monotonic() > deadline:
                if os.environ["LOCAL_RANK"] == "0":
                    self.board.tell_once(Failure(0, LAUNCHER_LOST))
                return self._signal(signal.SIGKILL)
            self._signal(ABANDON)
        if not self.expects_end:
            self.board.tell_once(Failure(self.board.rank, KILLED))

    def _until_told(self) -> None:
        """Or until the ward has ended."""
        board, calm = self.board, time.monotonic()
        while self._ward_lives():
            if board.is_told():
                return
            board.beat()
            self._listen_to_the_next()
            failure, now = board.failure(), time.monotonic()
            if failure is None:
                calm = now
            elif now - calm > MEETING_SECONDS:
                board.tell_once(failure)
            elif now - calm > ABANDON_SECONDS:
                self._signal(ABANDON)
        if not board.is_told():
            board.stop_beating()

    def _ward_lives(self) -> bool:
        """Takes a poll's time. A process that the ward has forked may hold the pipe open after its death."""
        if select.select([self.pipe], [], [], POLL_SECONDS)[0]:
            if not os.read(self.pipe, 1):
                return False
            self.expects_end = True
        return os.getppid() == self.ward

    def _listen_to_the_next(self) -> None:
        """A machine that is lost takes its sentinels with it."""
        rank = (self.board.rank + 1) % self.board.size
        beats, (before, since) = self.board.beats(rank), self.heard
        if not beats or beats != before:
            self.heard = beats, time.monotonic()
        elif time.monotonic() - since > SILENCE_SECONDS:
            self.board.tell_once(Failure(rank, SILENT))

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.ward, number)
