"""With lag, one engine samples through the whole run, and each step takes the oldest groups that are done.

Each process keeps its own share of every step, and so its own deadlines. What happens next always depends on
how many tokens have been sampled, and never on the clock, so a run can be repeated exactly.
"""

from collections.abc import Callable
from concurrent import futures
from functools import partial
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from rlmath.model.batch import input_length
from rlmath.parallel.failures import failing_together
from rlmath.rollout.interface import Group, Reserve, Rollout, RolloutEngine
from rlmath.rollout.sampler import Sampler
from rlmath.run.folder import Metrics
from rlmath.train.collecting.background import Background
from rlmath.train.collecting.deadlines import choose, oldest_first
from rlmath.train.collecting.draws import Draw, typical_requests
from rlmath.train.collecting.experience import Collector, Experience
from rlmath.train.collecting.judging import Judge
from rlmath.train.collecting.scoring import Scores
from rlmath.train.rescue import keeping_batch
from rlmath.train.statistics import sampling_metrics, timed

# Asking the other processes whether they are ready makes a GPU wait for the host.
DECODES_BETWEEN_POLLS = 16
SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2
FRESH_TOKENS = 4096


class StreamCollector(Collector):
    def __init__(self, judge: Judge, sampler: Sampler, reserve: Callable[[], Reserve]) -> None:
        super().__init__(judge, sampler)
        self.reserve, self.max_lag = reserve, self.recipe.rollout.max_lag
        self.engine: RolloutEngine | None = None
        self.draws: dict[Group, Draw] = {}
        self.scoring: dict[Draw, futures.Future[Callable[[], Scores]]] = {}
        self.dealt = 0
        """The last step whose hand the engine has been given."""

    def collect(self, step: int) -> Experience:
        times: Metrics = {"time/score": 0.0}
        replaced: list[Draw] = []
        self.sampler.restart_count()
        with timed(times, "sample"):
            with failing_together():
                engine = self._start_step(step)
            draws = self._sample_until_ready(engine, step, replaced, times)
            with failing_together():
                rollouts = (rollout for draw in draws for rollout in draw.group.in_order())
                engine.pause(self.reserve().room_for(sum(map(input_length, rollouts))))
                fresh = self._fresh_rollouts(engine, step)
        times["time/sample"] -= times["time/score"]

        described = [draw for draw in draws + replaced if not draw.attempt] or draws
        examples, metrics = self._conclude(draws, described, step)
        for draw in draws:
            del self.draws[draw.group]
        return Experience(draws, examples, metrics | sampling_metrics(self.sampler.count, times), fresh)

    def in_flight(self) -> list[Draw]:
        if self.engine is not None:
            self.engine.transcribe()
        return [*self.draws.values(), *super().in_flight()]

    def make_room(self, room: float) -> None:
        if self.engine is not None:
            self.engine.pause(room)

    def close(self) -> None:
        if self.engine is not None:
            self.background.close()
            self.engine.close()
        self.engine, self.draws, self.scoring = None, {}, {}

    def restore(self, checkpoint: Path, step: int) -> None:
        super().restore(checkpoint, step)
        self.dealt = step

    def _start_step(self, step: int) -> RolloutEngine:
        if self.engine is None:
            groups = (1 + self.max_lag) * len(self.deck.places)
            workload = typical_requests(self.deck.tasks, groups, self.recipe.rollout.samples)
            self.engine = self.sampler.open(self.params, workload, self.reserve())
            self.background = Background()
        else:
            self.engine.resume()
        self.engine.version = step - 1
        # No more is started than the steps within the lag, and within the run, will use.
        # A run of no steps still samples a batch, for the rewards of step 0.
        while self.dealt < min(step + self.max_lag, max(self.recipe.steps, 1)):
            self.dealt += 1
            self._submit(self.engine, self.deck.hand(self.dealt))
            self.deck.carried.pop(self.dealt, None)
        return self.engine

    def _submit(self, engine: RolloutEngine, draws: list[Draw]) -> None:
        self.draws |= {draw.group: draw for draw in draws}
        engine.submit([draw.group for draw in draws if draw.scores is None])

    def _sample_until_ready(
        self, engine: RolloutEngine, step: int, replaced: list[Draw], times: Metrics
    ) -> list[Draw]:
        """A process that has its share goes on decoding for later steps, until every process has."""
        choice = partial(choose, self.draws.values(), len(self.deck.places), step, self.max_lag)
        is_ready = False
        while True:
            with failing_together():
                if not is_ready and choice() is not None:
                    replaced += self._settle(engine, step, times)
                    is_ready = choice() is not None
            if all(gather_object([is_ready])):
                break
            with failing_together():
                self._decode(engine, step)
        with failing_together():
            replaced += self._settle(engine, step, times)
        return choice() or []

    def _decode(self, engine: RolloutEngine, step: int) -> None:
        """Alone, until a group has finished. Among others, until it is time to ask them again."""
        finished: list[Group] = []
        if PartialState().num_processes == 1:
            self.sampler.watch(0)
            while engine.is_busy and not finished:
                finished = engine.step()
        else:
            for _ in range(DECODES_BETWEEN_POLLS if self.sampler.decodes else 1):
                finished += engine.step()
            # Not before the steps, in which the others may need this process.
            self.sampler.watch(0)
        self._start_scoring(finished, step)

    def _start_scoring(self, groups: list[Group], step: int) -> None:
        for draw in (self.draws[group] for group in groups if group in self.draws):
            if draw.scores is None and draw not in self.scoring:
                self.scoring[draw] = self.background.submit(partial(self.judge.start_scoring, [draw], step))

    def _settle(self, engine: RolloutEngine, step: int, times: Metrics) -> list[Draw]:
        """Waits for the rewards of every finished group. Returns those that dynamic sampling replaced."""
        # Some may have finished as the engine paused, or before a checkpoint.
        self._start_scoring([group for group in self.draws if group.is_finished], step)
        replaced = []
        with timed(times, "score"):
            for draw, started in list(self.scoring.items()):
                with keeping_batch(step, partial(self.judge.records, [draw])):
                    while not futures.wait([started], SECONDS_BETWEEN_SIGNAL_CHECKS).done:
                        self.sampler.watch(0)
                    draw.scores = started.result()()
                del self.scoring[draw]
                if other := self.deck.replacement(draw):
                    replaced.append(self.draws.pop(draw.group))
                    self._submit(engine, [other])
        return replaced

    def _fresh_rollouts(self, engine: RolloutEngine, step: int) -> list[Rollout]:
        """The beginnings of some that started in this step, and so owe nothing to earlier weights."""
        engine.transcribe()
        fresh, room = [], FRESH_TOKENS
        for draw in oldest_first(self.draws.values()):
            for _, rollout in sorted(draw.group.rollouts.items()):
                if room > 0 and rollout.versions[0] == step - 1:
                    fresh.append(rollout.beginning(room))
                    room -= len(rollout.tokens)
        return fresh
