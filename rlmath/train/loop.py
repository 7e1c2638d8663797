"""The loop: sample, score, advantages, update, evaluate, checkpoint."""

from accelerate import Accelerator
from accelerate.utils import gather_object

from rlmath.config import Recipe
from rlmath.evaluation.benchmarks import evaluate, summarize, write_results
from rlmath.model.policy import Policy
from rlmath.rollout import make_sampler
from rlmath.train.atomic import atomic_folder
from rlmath.train.experience import Collector, Experience
from rlmath.train.folder import Metrics, RunFolder
from rlmath.train.inputs import RunInputs
from rlmath.train.learner import Learner
from rlmath.train.progress import Display
from rlmath.train.resume import Provenance, data_fingerprint
from rlmath.train.statistics import timed


class Loop:
    def __init__(
        self, recipe: Recipe, inputs: RunInputs, policy: Policy, accelerator: Accelerator, display: Display
    ) -> None:
        self.recipe, self.inputs, self.policy, self.display = recipe, inputs, policy, display
        self.folder, self.writes = RunFolder(recipe.out), accelerator.is_main_process
        self.sampler = make_sampler(policy, recipe.rollout.max_batch)
        self.collector = Collector(recipe, inputs.tasks, self.sampler, inputs.scorer, policy.source.tokenizer)
        self.learner = Learner(policy.network, recipe, accelerator)
        self.provenance = Provenance(
            recipe=recipe,
            start_fingerprint=policy.base_fingerprint,
            data_fingerprint=data_fingerprint(inputs.tasks),
        )

    def run(self) -> None:
        recipe, done = self.recipe, self.folder.last_checkpoint_step()
        self.display.start_rl(done, recipe.steps)
        first_batch = None
        if done:
            self.provenance.check_continues(self.folder.checkpoint(done))
            self.policy.restore(self.folder.checkpoint(done))
            self.learner.restore(self.folder.checkpoint(done))
        else:
            # Step 0 is the policy before RL, which is also the one that samples for step 1.
            self.display.show_phase("sampling")
            first_batch = self.collector.collect(1)
            rewards = {
                name: value for name, value in first_batch.metrics.items() if name.startswith("reward/")
            }
            self._record(0, rewards | self._evaluate(0))

        for step in range(done + 1, recipe.steps + 1):
            self.display.show_phase("sampling")
            experience, first_batch = first_batch or self.collector.collect(step), None
            metrics = dict(experience.metrics)

            self.display.show_phase("updating")
            with timed(metrics, "update"):
                metrics |= self.learner.update(experience.rollouts, experience.advantages, step)

            is_last = step == recipe.steps
            if step % recipe.eval.every == 0 or is_last:
                metrics |= self._evaluate(step)
                self._save_rollouts(step, experience)
            if step % recipe.checkpoint.every == 0 or is_last:
                self._checkpoint_and_record(step, metrics)
            else:
                self._record(step, metrics)

        if self.writes:
            with atomic_folder(self.folder.model) as folder:
                self.policy.save(folder, recipe.data.instruction)

    def _evaluate(self, step: int) -> Metrics:
        inputs, tokenizer = self.inputs, self.policy.source.tokenizer
        metrics: Metrics = {}
        if not inputs.benchmarks:
            return metrics
        self.display.show_phase("evaluating")
        with timed(metrics, "eval"):
            graded = evaluate(
                self.sampler, tokenizer, inputs.benchmarks, inputs.eval_params, self.recipe.seed
            )
        if self.writes:
            write_results(graded, inputs.eval_params, self.folder.evaluation(step))
        for name, samples in graded.items():
            summary = summarize(samples)
            metrics |= {
                f"eval/{name}/{key}": summary[key] for key in ("accuracy", "truncated", "mean_tokens")
            }
        return metrics

    def _save_rollouts(self, step: int, experience: Experience) -> None:
        records = gather_object(experience.records)
        if self.writes:
            self.folder.write_rollouts(step, records)

    def _checkpoint_and_record(self, step: int, metrics: Metrics) -> None:
        if not self.writes:
            return
        self.display.show_phase("saving")
        with atomic_folder(self.folder.checkpoint(step)) as folder:
            with timed(metrics, "checkpoint"):
                self.policy.save(folder, self.recipe.data.instruction)
                self.learner.save(folder)
                self.provenance.write(folder)
            # Before the checkpoint appears: resuming drops a row that is ahead, but cannot add one.
            self._record(step, metrics)
        self.folder.prune_checkpoints(self.recipe.checkpoint.keep)

    def _record(self, step: int, metrics: Metrics) -> None:
        if self.writes:
            row = {"step": step} | dict(sorted((k, v) for k, v in metrics.items() if k != "step"))
            self.folder.append_metrics(row)
            self.display.show_step(row)
