"""The engine for experts that are split among peers. Each pass through the model takes all of them."""

from collections.abc import Sequence
from typing import Any

import torch

from rlmath.kernels.packing import Packing
from rlmath.model.decoder import Decoder
from rlmath.model.memory import explain_out_of_memory
from rlmath.parallel.peers import PeerFailed, Peers
from rlmath.parallel.watch import uninterrupted
from rlmath.rollout.capacity import Capacity
from rlmath.rollout.engine import DecodingEngine
from rlmath.rollout.interface import Group, SamplingParams
from rlmath.rollout.runner import Decoding, Runner
from rlmath.rollout.scheduler import Prefix


class LockstepRunner(Runner):
    def _prefill(self, network: Decoder, prefixes: list[Prefix]) -> None:
        assert network.peers is not None
        (anyone_has_some,) = network.peers.most(len(prefixes))
        if prefixes:
            super()._prefill(network, prefixes)
        elif anyone_has_some:
            network.prefill(self._send([0, 0, 0]), Packing([3], self.device), None)


class LockstepEngine(DecodingEngine):
    """Each peer schedules its own rollouts. They meet before each step, to prefill or decode together.

    A step has as many rows as the fullest peer needs, so all replay the same CUDA graph. A peer with nothing
    to do still serves the others' tokens, and so counts as busy for as long as any peer is.
    """

    def __init__(self, peers: Peers, *settings: Any) -> None:
        self.peers, self._anyone_is_busy, self._steps_in_hand = peers, True, 0
        with peers.telling_of_failure():
            super().__init__(*settings)
        peers.most()

    def _make_runner(self, decoding: Decoding, capacity: Capacity, params: SamplingParams) -> Runner:
        # Rows for more than this peer's own capacity, since another's may be larger.
        return LockstepRunner(decoding, capacity, self.scheduler.table, params, self.max_batch)

    @property
    def is_busy(self) -> bool:
        return self._anyone_is_busy

    def submit(self, groups: Sequence[Group]) -> None:
        super().submit(groups)
        self._anyone_is_busy = True

    # Here already, since the peers may be left in an exchange, and this process with them.
    @explain_out_of_memory("Lower rollout.max_batch, and run again to resume.")
    @torch.no_grad()
    def step(self) -> list[Group]:
        try:
            with self.peers.telling_of_failure(), uninterrupted():
                self._step_together()
        except PeerFailed:
            # A signal that stopped the other may have come here too, and is then the better reason.
            self.watch(0)
            raise
        finished, self._finished = self._finished, []
        return finished

    def _step_together(self) -> None:
        """All that may stop one peer alone comes before the meeting, at which the others would hear of it."""
        self.watch(self._read_step() if len(self._unread) > self._steps_in_hand else 0)
        self._resume_parked()
        self._start_samples()
        prefixes, slots = self.scheduler.prefixes_to_prefill(), self._make_room()
        prefills, rows, is_busy = self.peers.most(len(prefixes), len(slots), not self.scheduler.is_empty)
        self._anyone_is_busy, self._steps_in_hand = bool(is_busy), 0
        if prefills:
            self.runner.prefill(prefixes)
        elif rows:
            launch = self.transcripts.launch(slots, self.version)
            self._unread.append((launch, self.runner.step(launch.inputs, at_least=rows)))
            self._steps_in_hand = self.steps_ahead
