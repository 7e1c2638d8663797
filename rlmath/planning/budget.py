"""What a run holds on each GPU, by the arithmetic with which the trainer sizes its cache and its passes."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from rlmath.errors import UserError
from rlmath.model.copies import narrow_matrices
from rlmath.model.decoder import Decoder
from rlmath.model.experts import count_routed, experts_in_a_layer, routed_experts
from rlmath.model.experts.split import SplitExperts
from rlmath.model.loading.source import ModelSource
from rlmath.model.memory import ADAM, GIB, GRADIENT, Footprint
from rlmath.model.network import Network
from rlmath.model.policy import checked_skeleton, make_network, resolve_dtype
from rlmath.model.recomputation import PASSES_THAT_REPAY_PARKING, Kept, UpdateBytes, ample_room, update_bytes
from rlmath.parallel.grid import count_peers
from rlmath.parallel.peers import Peers
from rlmath.planning.cards import Card
from rlmath.prompting.tasks import Task
from rlmath.recipe.schema import LoraSpec, Precision, Recipe
from rlmath.rollout.capacity import Capacity, left_beside, movable_bytes, plan_capacity
from rlmath.rollout.interface import Reserve
from rlmath.rollout.runner import Decoding
from rlmath.rollout.sampler import ENGINE_BATCH, GENERATE_BATCH
from rlmath.train.collecting.draws import typical_requests

# Of the trainer's bounds on activations, the benchmarks' updates reach about this share.
SHARE_OF_BOUND_USED = 0.9
# A quarter of a host with 256 GiB for each GPU.
HOST_BYTES_FOR_PARKING = 64 * GIB
GPUS_A_MACHINE = 8
FUSED = "copies fused for decoding"


@dataclass(frozen=True)
class Shapes:
    """A policy with no weights in it."""

    network: Network
    frozen: int
    trained: int
    routed: int
    """Parameter counts. The routed experts are among the frozen, or among the trained."""
    source: ModelSource
    is_sharded: bool
    """Several GPUs are planned with FSDP2, but for an adapter on a dense model, which would gain nothing."""
    peers: int
    """How many GPUs share out the routed experts. The network has the fullest one's."""
    fused_bytes: int
    """Of the weights that a decoding step reads in copies of its own."""

    @staticmethod
    def of(
        source: ModelSource, lora: LoraSpec | None, precision: Precision, per_machine: int = 0
    ) -> "Shapes":
        """`per_machine` is from `gpus_per_machine`."""
        model = checked_skeleton(source, lora)
        trained, routed = (
            model.num_parameters(only_trainable=True),
            count_routed(model) if source.family else 0,
        )
        frozen, is_sharded = model.num_parameters() - trained, bool(per_machine and (routed or not lora))
        peers = count_peers(per_machine, experts_in_a_layer(model)) if routed and is_sharded else 1
        for name, experts in routed_experts(model).items() if routed and is_sharded else ():
            model.set_submodule(name, SplitExperts(experts, Peers(peers - 1, peers)))
        network = make_network(model, resolve_dtype(precision, torch.device("cuda")))
        fused_bytes = _fused_bytes(network, source) if isinstance(network, Decoder) else 0
        for experts in routed_experts(model).values():
            experts.format = source.experts
        return Shapes(network, frozen, trained, routed, source, is_sharded, peers, fused_bytes)


@torch.no_grad()
def _fused_bytes(network: Decoder, source: ModelSource) -> int:
    """Makes the step on the meta device, once the weights have the dtypes in which an engine finds them."""
    in_fp32 = source.family.fp32_weights if source.family else ()
    frozen = [p for name, p in network.named_parameters() if not (p.requires_grad or name.endswith(in_fp32))]
    for weight in [*narrow_matrices(network), *frozen]:
        weight.data = torch.empty(weight.shape, dtype=network.dtype, device="meta")
    made = {tensor.untyped_storage() for tensor in Decoding(network).fused.tensors}
    return sum(storage.nbytes() for storage in made - {p.untyped_storage() for p in network.parameters()})


@dataclass(frozen=True)
class Budget:
    """The bytes on one GPU in each half of a step, by part."""

    sampling: dict[str, float]
    updating: dict[str, float]
    sequences: int
    """That decode at once."""
    share_recomputed: float
    obstacle: str | None
    """Why the run does not fit, if it does not."""

    @property
    def peak(self) -> float:
        return max(sum(self.sampling.values()), sum(self.updating.values()))


def gpus_per_machine(gpus: int) -> int:
    """0 for a single process."""
    return math.gcd(gpus, GPUS_A_MACHINE) if gpus > GPUS_A_MACHINE else gpus * (gpus > 1)


def make_budget(shapes: Shapes, recipe: Recipe, tasks: list[Task], card: Card, gpus: int) -> Budget:
    network, spec, total = shapes.network, recipe.rollout, card.gib * GIB
    shards = gpus if shapes.is_sharded else None
    footprint = Footprint(recipe.algorithm.kl_coef > 0, recipe.algorithm.has_critic, shards, shapes.peers)
    frozen = footprint.frozen(shapes.frozen, shapes.routed, network.dtype, shapes.source.experts)
    share_routed = 0 if shapes.frozen else shapes.routed / shapes.trained
    sampling, updating = (
        {"frozen weights": frozen, "trained weights and their state": shapes.trained * each}
        for each in (footprint.sampling(network.dtype, share_routed), footprint.updating(network.dtype))
    )
    weights = max(sum(sampling.values()), sum(updating.values()))
    sampling[FUSED] = shapes.fused_bytes
    # Without lag the engine closes for the update, and under FSDP2 it gives up all its weights.
    updating[FUSED] = shapes.fused_bytes if spec.max_lag and not shards else 0
    free, groups = int(total - sum(sampling.values())), math.ceil(spec.prompts / gpus)
    mean_prompt = sum(len(task.tokens) for task in tasks) / len(tasks)
    step_tokens = int(groups * spec.samples * (mean_prompt + spec.max_new_tokens))
    longest = max(len(task.tokens) for task in tasks) + spec.max_new_tokens
    tokens = max(longest, min(recipe.learner.micro_batch_tokens, step_tokens))

    obstacle = None
    if isinstance(network, Decoder):
        needs, layers = update_bytes(network, tokens, footprint.shards), len(network.model.layers)
        room = update_bytes(network, recipe.most_tokens_a_pass, footprint.shards).room
        requests = typical_requests(tasks, (1 + spec.max_lag) * groups, spec.samples)
        # Under FSDP2, a pause also gives up the copy of the weights that sampling reads.
        gathered = shapes.trained * footprint.copy(network.dtype, share_routed) + shapes.fused_bytes
        # The cache is sized before Adam has its moments.
        at_first = free + ADAM * shapes.trained // (shards or 1)
        yielded = movable_bytes(network, HOST_BYTES_FOR_PARKING, at_first) + (int(gathered) if shards else 0)
        left = left_beside(Reserve(0, room) if spec.max_lag else None, max(0, free), yielded)
        limits = spec.max_new_tokens, spec.max_batch or ENGINE_BATCH, left, HOST_BYTES_FOR_PARKING
        try:
            capacity = plan_capacity(network, requests, *limits, spec.max_lag > 0, draws_plainly=True)
        except UserError:
            capacity = Capacity(0, 0, 0)
            obstacle = f"what is left beside the weights cannot hold one rollout of {longest:,} tokens"
    else:
        config = shapes.source.config.get_text_config()
        needs, layers = _padded_update(config, tokens), config.num_hidden_layers
        room, rows = 0, min(spec.max_batch or GENERATE_BATCH, groups * spec.samples)
        capacity = Capacity(rows, 0, 0, cache_bytes=rows * longest * _key_value_bytes(config))
    sampling |= {"rollout cache": capacity.cache_bytes, "activations": capacity.passing_bytes}

    # The gradients are not there yet when a pass decides how many layers to keep.
    spare = total - sum(updating.values()) + GRADIENT * shapes.trained / (footprint.shards or 1)
    if spec.max_lag and isinstance(network, Decoder):
        ample = 0 if recipe.learner.activation_checkpointing else ample_room(network, needs)
        wanted = Reserve(0, room, ample, PASSES_THAT_REPAY_PARKING * tokens).room_for(step_tokens)
        updating["rollout cache"] = max(0, min(capacity.cache_bytes, spare - wanted))
        spare -= updating["rollout cache"]
    kept = needs.kept(spare, layers) if isinstance(network, Decoder) else Kept(layers, layers)
    kept = Kept(0, 0) if recipe.learner.activation_checkpointing else kept
    updating["activations"] = SHARE_OF_BOUND_USED * needs.activations(kept)

    if weights > total:
        obstacle = f"the weights and their training state alone take {weights / GIB:.1f} GiB"
    elif sum(updating.values()) > total:
        obstacle = f"an update on {tokens:,} tokens at once takes {sum(updating.values()) / GIB:.1f} GiB"
    elif sum(sampling.values()) > total:
        obstacle = (
            f"sampling {capacity.running} sequences at once takes {sum(sampling.values()) / GIB:.1f} GiB"
        )
    return Budget(sampling, updating, capacity.running, 1 - sum(kept) / (2 * layers), obstacle)


def _key_value_bytes(config: Any) -> int:
    """Of one token, in the cache of `generate()`."""
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width


def _padded_update(config: Any, tokens: int) -> UpdateBytes:
    """Rough bounds for a model that runs its own forward pass, whose logits exist whole."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    layer = tokens * (32 * config.hidden_size + 8 * inner)
    inputs = tokens * 4 * config.hidden_size * config.num_hidden_layers
    return UpdateBytes(0, 8 * tokens * config.vocab_size + inputs + layer, layer // 2, layer // 2)
