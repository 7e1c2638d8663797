"""The loop: sample, score, advantages, update, evaluate, checkpoint."""

import logging
import math
from contextlib import closing
from functools import partial
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import gather_object

from rlmath.evaluation.benchmarks import evaluate
from rlmath.evaluation.results import write_results
from rlmath.model.policy import Policy
from rlmath.parallel.failures import failing_together
from rlmath.parallel.saving import GATHERING_BYTES, shared_folder
from rlmath.recipe.schema import Recipe
from rlmath.rollout.sampler import Sampler
from rlmath.run.folder import Metrics, RunFolder
from rlmath.run.resume import Provenance, data_fingerprint, seal_together, warn_of_another_prompt
from rlmath.run.trackers import Trackers
from rlmath.train.collecting.draws import Deck, GroupMaker
from rlmath.train.collecting.experience import Experience
from rlmath.train.collecting.judging import Judge, Record
from rlmath.train.collecting.preselect import preselect
from rlmath.train.collecting.rounds import RoundCollector
from rlmath.train.collecting.streaming import StreamCollector
from rlmath.train.inputs import RunInputs
from rlmath.train.interrupts import Signals
from rlmath.train.learning.learner import Learner
from rlmath.train.progress import Display
from rlmath.train.recorder import Recorder
from rlmath.train.rescue import Rescue, keeping_batch
from rlmath.train.statistics import timed

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        recipe: Recipe,
        inputs: RunInputs,
        policy: Policy,
        accelerator: Accelerator,
        display: Display,
        trackers: Trackers,
        make_group: GroupMaker,
    ) -> None:
        self.recipe, self.inputs, self.policy, self.display = recipe, inputs, policy, display
        self.folder, self.writes = RunFolder(recipe.out), accelerator.is_main_process
        self.accelerator, self.recorder = accelerator, Recorder(recipe, trackers, display)
        self.signals = Signals()
        self.sampler = Sampler(policy, recipe.rollout.max_batch, self._watch_sampling)
        tasks = inputs.tasks
        if recipe.data.preselect:
            display.show_phase("measuring pass rates")
            tasks = preselect(tasks, policy, self.sampler, recipe, self.folder.pass_rates)
        self.learner = Learner(
            policy.network, recipe, inputs.objective, inputs.ptx_data, accelerator, policy.sharding
        )
        judge = Judge(Deck(recipe, tasks, make_group), inputs.scorer, inputs.objective, policy.source)
        self.collector = (
            StreamCollector(judge, self.sampler, self.learner.reserve)
            if recipe.rollout.max_lag
            else RoundCollector(judge, self.sampler)
        )
        self.provenance = Provenance(
            recipe=recipe,
            start_fingerprint=policy.base_fingerprint,
            data_fingerprint=data_fingerprint(inputs.tasks),
        )
        self.rescue = Rescue(self.folder, self._save_into)

    def run(self, done: int) -> None:
        """Continues from the checkpoint of step `done`, or from the start if that is 0."""
        self.display.start_rl(done, self.recipe.steps)
        with closing(self.collector):
            with self.rescue.on_failure():
                if done:
                    self._resume(done)
                first_batch = None if done else self._measure_step_0()
            with self.signals.deferred(), closing(self.recorder), self.rescue.on_failure():
                for step in range(done + 1, self.recipe.steps + 1):
                    self._take_step(step, first_batch)
                    first_batch = None
        with shared_folder(self.folder.model) as folder:
            self.policy.save(folder)

    def _take_step(self, step: int, sampled: Experience | None) -> None:
        recipe = self.recipe
        self.display.show_phase("sampling")
        experience = sampled or self.collector.collect(step)
        metrics, records = dict(experience.metrics), partial(self.collector.records, experience)

        self.display.show_phase("updating")
        with self.rescue.updating(step, metrics), keeping_batch(step, records), timed(metrics, "update"):
            metrics |= self.learner.check_sampler(experience.fresh)
            metrics |= self.learner.update(experience.examples, step)

        is_last, evaluates, every = step == recipe.steps, self._evaluates(step), recipe.rollout.save_every
        if step % every == 0 if every else evaluates:
            self._save_rollouts(step, records())
        if evaluates:
            metrics |= self._evaluate(step)

        signal, may_be_best = self.signals.on_any_process(), evaluates and recipe.checkpoint.best
        if step % recipe.checkpoint.every == 0 or is_last or may_be_best or signal:
            self._checkpoint_and_record(step, metrics)
        else:
            self._record(step, metrics)
        if signal and not is_last:
            logger.warning(f"Saved step {step}. Run the same command to resume.")
            self.accelerator.wait_for_everyone()
            raise SystemExit(128 + signal)

    def _watch_sampling(self, tokens: int) -> None:
        self.signals.stop_if_received()
        self.display.show_decoding(tokens)

    def _resume(self, step: int) -> None:
        checkpoint = self.folder.checkpoint(step)
        self.provenance.check_continues(checkpoint)
        warn_of_another_prompt(checkpoint, self.policy.source, self.recipe)
        self.policy.restore(checkpoint)
        self.learner.restore(checkpoint)
        self.collector.restore(checkpoint, step)
        if (metrics := self.rescue.unrecorded_metrics(step)) is not None:
            self._record(step, metrics | (self._evaluate(step) if self._evaluates(step) else {}))
        # The run may have died between saving and pruning.
        self._prune()

    def _measure_step_0(self) -> Experience:
        """Step 0 is the policy before RL. It also samples step 1's batch, which is returned."""
        self.display.show_phase("sampling")
        batch = self.collector.collect(1)
        rewards = {name: value for name, value in batch.metrics.items() if name.startswith("reward/")}
        self._record(0, rewards | self._evaluate(0))
        return batch

    def _evaluates(self, step: int) -> bool:
        return step % self.recipe.eval.every == 0 or step == self.recipe.steps

    def _evaluate(self, step: int) -> Metrics:
        inputs, tokenizer = self.inputs, self.policy.source.tokenizer
        metrics: Metrics = {}
        if not inputs.benchmarks:
            return metrics
        self.display.show_phase("evaluating")
        seed = self.folder.starting_seed(self.recipe)
        with timed(metrics, "eval"):
            self.collector.make_room(math.inf)
            graded = evaluate(self.sampler, tokenizer, inputs.benchmarks, inputs.eval_params, seed)
        with failing_together():
            folder = self.folder.evaluation(step)
            protocols = {b.name: b.protocol(inputs.eval_params, seed) for b in inputs.benchmarks}
            summaries = write_results(graded, protocols, folder) if self.writes else {}
        for summary in summaries.values():
            name = summary["benchmark"]
            metrics |= {
                f"eval/{name}/{key}": summary[key] for key in ("accuracy", "truncated", "mean_tokens")
            }
        return metrics

    def _save_rollouts(self, step: int, records: list[Record]) -> None:
        records = gather_object(records)
        with failing_together():
            self.recorder.save_rollouts(step, records)

    def _record(self, step: int, metrics: Metrics) -> None:
        with failing_together():
            self.recorder.record(step, metrics)

    def _checkpoint_and_record(self, step: int, metrics: Metrics) -> None:
        with shared_folder(self.folder.checkpoint(step)) as folder:
            with timed(metrics, "checkpoint"):
                self._save_into(folder, step)
            # Before the checkpoint appears: resuming drops a row that is ahead, but cannot add one.
            self._record(step, metrics)
        self.rescue.note_saved()
        self._prune()
        if self.accelerator.device.type == "cpu":
            # A resumed run rebuilds the cache of what is in flight. Doing the same here makes the two agree
            # to the last bit, which a GPU does not promise, and would pay for with a long prefill.
            self.accelerator.wait_for_everyone()
            self.collector.restore(self.folder.checkpoint(step), step)

    def _save_into(self, folder: Path, step: int) -> None:
        self.display.show_phase("saving")
        if self.policy.sharding:
            # After a signal or a failure in sampling, the engine still fills the GPU.
            self.collector.make_room(GATHERING_BYTES)
        self.policy.save(folder)
        self.learner.save(folder)
        self.collector.save(folder)
        if self.writes:
            self.provenance.write(folder, step, self.collector.deck.place_after(step))
        seal_together(folder)

    def _prune(self) -> None:
        if self.writes:
            self.folder.prune_checkpoints(self.recipe.checkpoint.keep, self.recipe.checkpoint.best)
