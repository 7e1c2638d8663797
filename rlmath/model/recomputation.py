"""What an update takes of a GPU, and so which activations it can keep for the backward pass."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rlmath.kernels.logprobs import CHUNK_ELEMENTS
from rlmath.model.experts import stack_sizes
from rlmath.model.memory import GRADIENT

# The rest is lost to fragmentation.
USABLE_SHARE = 0.9
# Moving a byte to the host and back takes about as long as a feed-forward block's byte saves in these.
PASSES_THAT_REPAY_PARKING = 16


class Kept(NamedTuple):
    """How many of the last layers keep each block's activations, and so do not compute them again."""

    feed_forwards: int
    mixers: int


class UpdateBytes(NamedTuple):
    """Bounds for one micro-batch, beside the weights."""

    state: int
    """Gradients, which may not exist yet."""
    passing: int
    """With every layer recomputed."""
    per_feed_forward: int
    per_mixer: int
    """On average, since their kinds alternate."""

    @property
    def room(self) -> int:
        """The free memory in which an update is sure to fit."""
        return self.room_to_keep(Kept(0, 0))

    def room_to_keep(self, kept: Kept) -> int:
        return math.ceil((self.state + self.activations(kept)) / USABLE_SHARE)

    def kept(self, free: float, layers: int) -> Kept:
        """Feed-forward blocks go first, since a byte of theirs saves more time."""
        spare = max(0, USABLE_SHARE * free - self.state - self.passing)
        feed_forwards = min(layers, int(spare // self.per_feed_forward))
        spare -= layers * self.per_feed_forward
        return Kept(feed_forwards, min(layers, max(0, int(spare // self.per_mixer))))

    def activations(self, kept: Kept) -> int:
        return self.passing + kept.feed_forwards * self.per_feed_forward + kept.mixers * self.per_mixer


def update_bytes(decoder: Any, tokens: int, shards: int | None) -> UpdateBytes:
    config, layers = decoder.config, decoder.model.layers
    sparse = [layer.mlp for layer in layers if layer.is_sparse]
    trained = sum(p.numel() for p in decoder.parameters() if p.requires_grad)
    layer_weights = trained // len(layers)
    # The experts that a peer has are split only over the machines.
    peers = decoder.peers.size if decoder.peers else 1
    routed = sum(p.numel() for mlp in sparse for p in mlp.experts.parameters() if p.requires_grad)
    own = (trained + routed * (peers - 1)) // (shards or 1)
    # FSDP2 holds two layers in bf16, and one's gradient in bf16 and in fp32. It holds the head throughout.
    head = config.vocab_size * config.hidden_size * decoder.model.embed_tokens.weight.requires_grad
    gathered = 10 * layer_weights + 4 * head if shards else 0
    # Beside the gradient that it has, a trained head takes a cast, its chunks' sum and one chunk's gradient.
    logits = 4 * 4 * min(CHUNK_ELEMENTS, tokens * config.vocab_size) + (2 + 4 + 4) * head
    widened_experts = 2 * max((max(stack_sizes(mlp.experts)) for mlp in sparse), default=0)
    inputs = len(layers) * tokens * 4 * config.hidden_size

    # A dense layer among sparse ones is the first, and so the last to be kept.
    mlp = (sparse[0] if sparse else layers[0].mlp).activations
    widths, hidden = decoder.dtype.itemsize // 2, config.hidden_size
    # Each block also keeps its normalised input. This one keeps the fp32 input, and casts of trained weights.
    feed_forward = widths * (tokens * (mlp.kept + 6 * hidden) + 2 * layer_weights)
    mixers = [widths * tokens * (layer.mixer.activations.kept + 2 * hidden) for layer in layers]
    # A layer's mixer is held while first the feed-forward block's gradients pass, and then its own.
    backward = feed_forward + widths * tokens * 4 * mlp.widest + widened_experts
    passing = gathered + inputs + max(logits, max(mixers) + max(backward, 3 * max(mixers) // 2))
    if decoder.peers:
        # All the peers' tokens and their sums, and room for twice a fair share of the experts' work.
        passing += 2 * peers * tokens * config.hidden_size * decoder.dtype.itemsize + feed_forward
    return UpdateBytes(GRADIENT * own, passing, feed_forward, sum(mixers) // len(layers))


def ample_room(decoder: Any, needs: UpdateBytes) -> int:
    """What is worth taking from a paused engine: enough to keep every feed-forward block."""
    return needs.room_to_keep(Kept(0 if decoder.recomputes_every_layer else len(decoder.model.layers), 0))


def shards_of(module: nn.Module) -> int | None:
    return max((p.device_mesh.size() for p in module.parameters() if isinstance(p, DTensor)), default=None)


def activations_that_fit(decoder: Any, tokens: int) -> Kept:
    device, layers = decoder.device, len(decoder.model.layers)
    if device.type != "cuda":
        return Kept(layers, layers)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return update_bytes(decoder, tokens, shards_of(decoder)).kept(free, layers)
