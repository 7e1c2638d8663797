"""Where a launch's processes post a failure: in the launcher's store, which works when collectives do not."""

import json
import mmap
import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError, PrefixStore, TCPStore

from rlmath.errors import printable

# A machine that has not answered for this long is taken for lost.
SILENCE_SECONDS = 30


class Failure(NamedTuple):
    rank: int
    cause: str


class Board:
    """One connection. Using it raises `DistError` once the first machine's launcher has gone."""

    def __init__(self, told: mmap.mmap) -> None:
        """`told` is a byte that a process shares with its sentinel, and that outlasts the store."""
        self._told = told
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(*address, timeout=timedelta(seconds=SILENCE_SECONDS))
        self._store = PrefixStore(f"rlmath/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)

    def post(self, failure: Failure) -> Failure:
        """Only the first failure stays, since the rest follow from it. Returns that one."""
        return Failure(*json.loads(self._store.compare_set("failure", "", json.dumps(failure))))

    def failure(self) -> Failure | None:
        # Reading a key that has just been deleted would wait for it, and this does not.
        posted = self._store.compare_set("failure", "", "")
        return Failure(*json.loads(posted)) if posted else None

    def withdraw(self) -> None:
        self._store.delete_key("failure")

    def tell_once(self, failure: Failure) -> bool:
        """Prints it, unless any process has printed one. Returns whether this one did."""
        is_first = not self._told[0]
        # Without the store, a second message is better than none.
        with suppress(DistError):
            is_first = is_first and self._store.add("told", 1) == 1
        self._told[0] = True
        if is_first:
            print(
                printable(f"{self.heading(failure)}\n{failure.cause}\n"), end="", file=sys.stderr, flush=True
            )
        return is_first

    def heading(self, failure: Failure) -> str:
        return f"Process {failure.rank} of {self.size} failed."

    def is_told(self) -> bool:
        """Once it is, leave the store alone: it is about to go, and torch would log pages about that."""
        if not self._told[0] and self._store.check(["told"]):
            self._told[0] = True
        return bool(self._told[0])

    def beat(self) -> None:
        self._store.add(f"beats/{self.rank}", 1)

    def stop_beating(self) -> None:
        self._store.set(f"beats/{self.rank}", "0")

    def beats(self, rank: int) -> int:
        """0 before that process has started, and after it has ended."""
        return self._store.add(f"beats/{rank}", 0)
