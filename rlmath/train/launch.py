"""A run from start to end: the checks, the warm start, and the loop."""

import logging
import math
from contextlib import nullcontext
from dataclasses import replace

from accelerate import Accelerator, PartialState

from rlmath.model.batch import Demonstration
from rlmath.model.loading.source import ModelSource
from rlmath.model.memory import Footprint, explain_out_of_memory, prefer_growing_segments
from rlmath.model.policy import (
    Policy,
    check_loadable,
    count_experts,
    load_policy,
    load_sharded_policy,
    resolve_dtype,
)
from rlmath.model.sharding import shares_in
from rlmath.model.threads import threads_for
from rlmath.parallel.grid import count_peers, processes_per_machine
from rlmath.parallel.processes import check_same_weights, join_processes, wants_sharding
from rlmath.parallel.saving import shared_folder
from rlmath.recipe.schema import LoraSpec, Recipe
from rlmath.rollout.interface import Group
from rlmath.run.folder import RunFolder
from rlmath.run.resume import keep_starting_model
from rlmath.run.trackers import open_trackers
from rlmath.run.user_code import keep_user_code
from rlmath.storage.atomic import explain_full_disk
from rlmath.train.checks import check_run, starting_model, warm_start_lora
from rlmath.train.collecting.draws import GroupMaker
from rlmath.train.loop import Loop
from rlmath.train.progress import Display, final_report, open_display
from rlmath.train.warm_start import warm_start

logger = logging.getLogger(__name__)


@explain_out_of_memory(
    "Lower learner.micro_batch_tokens, rollout.max_batch or warm_start.batch_size, or set "
    "learner.activation_checkpointing=true, and run again to resume."
)
def launch(recipe: Recipe, make_group: GroupMaker = Group) -> None:
    prefer_growing_segments()
    shards = wants_sharding()
    with explain_full_disk(recipe.out), join_processes():
        _run(recipe, shards, make_group)


def _run(recipe: Recipe, shards: bool, make_group: GroupMaker) -> None:
    state, folder = PartialState(), RunFolder(recipe.out)
    dtype = resolve_dtype(recipe.model.dtype, state.device)
    run = check_run(recipe)
    done, source, pending, inputs = run.done, run.source, run.pending_warm_start, run.inputs
    holder = (run.fork and run.fork.parent) or folder
    is_from_another_run = source.manifest and not (holder.start.exists() or holder.warm_start.exists())
    alone = Footprint()
    if shards:
        peers = count_peers(processes_per_machine(), count_experts(source))
        alone = Footprint(shards=state.num_processes, peers=peers)
    footprint = replace(
        alone, reference=recipe.algorithm.kl_coef > 0, critic=inputs.objective.advantage is None
    )
    check_loadable(source, recipe.model.lora, dtype, state.device, footprint=footprint)
    if pending:
        check_loadable(source, warm_start_lora(recipe, source), dtype, state.device, footprint=alone)
    state.wait_for_everyone()

    is_main = state.is_main_process
    claim = folder.claim(recipe, run.saved, run.stamp) if is_main else nullcontext()
    with (
        claim,
        threads_for(source.config),
        open_trackers(recipe, is_main) as trackers,
        open_display(is_main) as display,
    ):
        if is_main:
            folder.write_removed(inputs.removed)
            folder.write_prompt_format(inputs.prompt_format)
            if is_from_another_run:
                keep_starting_model(source, folder.start)
            if run.fork:
                run.fork.link_into(folder)
            keep_user_code(folder, recipe, done)
        if is_from_another_run or run.fork:
            state.wait_for_everyone()
            source = starting_model(recipe)
        # The network has its own autocast.
        accelerator = Accelerator(
            cpu=state.device.type == "cpu", mixed_precision="no", gradient_accumulation_steps=1
        )
        if pending:
            source = source.prompted_with(inputs.prompt_format)
            _warm_start(recipe, source, inputs.warm_start_data, accelerator, display, shards)
            # It holds the warm start's model, whose memory RL needs.
            accelerator.free_memory()
            state.wait_for_everyone()
            source = starting_model(recipe)
        policy = _load(recipe, source.prompted_with(inputs.prompt_format), recipe.model.lora, shards)
        Loop(recipe, inputs, policy, accelerator, display, trackers, make_group).run(done)
        accelerator.wait_for_everyone()
    if is_main:
        print(final_report(folder, recipe))


def _load(recipe: Recipe, source: ModelSource, lora: LoraSpec | None, shards: bool) -> Policy:
    device = PartialState().device
    settings = source, lora, resolve_dtype(recipe.model.dtype, device), device
    policy = load_sharded_policy(*settings) if shards else load_policy(*settings)
    check_same_weights(policy.base_fingerprint)
    if recipe.learner.activation_checkpointing:
        policy.checkpoint_activations()
    parameters = dict(policy.stock.named_parameters())
    sizes = {name: math.prod(s.shape) for name, s in shares_in(policy.stock, parameters.items()).items()}
    total, trained = (
        sum(sizes.values()),
        sum(sizes[name] for name, p in parameters.items() if p.requires_grad),
    )
    how = f", sharded {PartialState().num_processes} ways with FSDP2" if shards else ""
    logger.info(
        f"Loaded {source.config.model_type} on {device}: {total:,} parameters, {trained:,} trainable{how}."
    )
    return policy


def _warm_start(
    recipe: Recipe,
    source: ModelSource,
    demonstrations: list[Demonstration],
    accelerator: Accelerator,
    display: Display,
    shards: bool,
) -> None:
    assert recipe.warm_start is not None
    policy = _load(recipe, source, warm_start_lora(recipe, source), shards)
    display.start_warm_start(recipe.warm_start.steps)
    warm_start(
        policy.network,
        demonstrations,
        recipe.warm_start,
        recipe.seed,
        accelerator,
        display.show_warm_start_step,
    )
    with shared_folder(RunFolder(recipe.out).warm_start) as partial:
        policy.save(partial)
