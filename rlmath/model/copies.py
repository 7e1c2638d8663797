"""Second views of a network that copy only trainable weights. Frozen ones are always shared."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from rlmath.model.experts import format_of, routed_experts
from rlmath.model.network import Network
from rlmath.parallel.tensors import whole

N = TypeVar("N", bound=Network)


def _substitute(network: N, replacements: Mapping[Any, Tensor], trainable: bool = False) -> N:
    memo = {id(tensor): tensor for tensor in itertools.chain(network.parameters(), network.buffers())}
    memo |= {id(old): nn.Parameter(new, requires_grad=trainable) for old, new in replacements.items()}
    return copy.deepcopy(network, memo)


def snapshot(network: N) -> N:
    """The network as it is now, whatever training later does to it."""
    return _substitute(network, {p: p.detach().clone() for p in network.parameters() if p.requires_grad})


def trainable_copy(network: N) -> N:
    """A network that trains apart from this one, with no output head."""
    head = network.output_head
    used = (p for module in network.modules() if module is not head for p in module.parameters(recurse=False))
    twin = _substitute(network, {p: p.detach().clone() for p in used if p.requires_grad}, trainable=True)
    twin.output_head.weight = twin.output_head.bias = None
    return twin


def outline(network: N) -> N:
    """The network with only the shapes of its trainable weights."""
    shapes = {
        p: torch.empty_like(p, device="meta", dtype=torch.float32)
        for p in network.parameters()
        if p.requires_grad
    }
    return _substitute(network, shapes, trainable=True)


def gathered(outline: N, sharded: N) -> N:
    """The outline with the sharded network's weights. Matrices are cast before they travel."""
    narrowed = set(narrow_matrices(outline))
    weights: dict[Tensor, Tensor] = {}
    for name, parameter in outline.named_parameters():
        if parameter.requires_grad:
            shard = sharded.get_parameter(name).detach()
            weights[parameter] = whole(shard.to(outline.dtype) if parameter in narrowed else shard)
    return _substitute(outline, weights)


def narrow_matrices(network: Network) -> list[Tensor]:
    """The weights that matrix products read in the network's dtype, unless they are embeddings too."""
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
    owners = [module for module in network.modules() if isinstance(module, nn.Linear)]
    owners += [each for each in routed_experts(network).values() if not format_of(each).is_packed]
    return [parameter for owner in owners for parameter in owner.parameters() if parameter not in embeddings]


class CastView(Generic[N]):
    """Holds the fp32 matrices in the network's dtype, so that decoding does not cast them for each token."""

    def __init__(self, network: N) -> None:
        self._casts: dict[Tensor, Tensor] = {
            p: p.detach().to(network.dtype) for p in narrow_matrices(network) if p.dtype != network.dtype
        }
        self.network = _substitute(network, self._casts)

    @torch.no_grad()
    def refresh(self) -> None:
        for master, cast in self._casts.items():
            cast.copy_(master)
