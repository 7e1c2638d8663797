"""FSDP2: where each weight of a network lives.

- Routed experts are shared out among peers as they load. Those that train are split further, by rows, over
  the machines.
- Other trainable matrices are split by rows over all processes.
- A family's small trainable weights, which must stay in fp32, are whole on every process, as frozen ones are.

Most of what is here is collective: every process must call it, in the same order.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rlmath.model.copies import gathered, narrow_matrices, outline
from rlmath.model.decoder import Decoder, DecoderLayer
from rlmath.model.experts.split import split_experts
from rlmath.model.network import Network
from rlmath.parallel.grid import ProcessGrid
from rlmath.parallel.tensors import Share, local

M = TypeVar("M", bound=nn.Module)


class Sharding:
    """Shards a network in place, and makes copies of it afterwards."""

    def __init__(self, network: Network, grid: ProcessGrid, device: torch.device) -> None:
        """Trainable weights may be in any dtype, and mapped from files. Each process reads only its rows."""
        self.network, self.grid, self.device = network, grid, device
        for module in network.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
        weights = {name: p.detach() for name, p in network.named_parameters() if p.requires_grad}
        # FSDP's modules cannot be copied, so copies start from this.
        self.outline = outline(network)
        self._shard(network, network)
        for name in list(weights):
            Share.of(network.get_parameter(name)).fill(weights.pop(name))

    def copy(self, make: Callable[[Network], M], body: str = "") -> M:
        """`make(network)`, sharded. It holds the copy as its submodule `body`. New weights start at zero."""
        twin = make(self.outline)
        network: Any = twin.get_submodule(body)
        self._shard(twin, network)
        for name, parameter in network.named_parameters():
            if (original := self.network.get_parameter(name)).requires_grad:
                local(parameter).copy_(local(original))
        return twin

    def gather(self) -> Network:
        """The network for sampling, which is whole but for the other peers' experts."""
        return gathered(self.outline, self.network)

    def _shard(self, module: nn.Module, network: Network) -> None:
        """Leaves fp32 zeros in each weight that trains or has no values yet, but for experts that stay."""
        staying = self._staying(module)
        renewed = [p for p in module.parameters() if p.is_meta or (p.requires_grad and p not in staying)]
        _replace(module, {p: torch.empty_like(p, device="meta", dtype=torch.float32) for p in renewed})
        split, matrices = self._to_split(module, network), set(narrow_matrices(network))
        ignored = set(module.parameters()) - split
        for unit, mesh in self._units(module, network):
            # Those that an inner unit has taken are new tensors, and no longer among `split`.
            if (weights := split & set(unit.parameters())) or unit is module:
                dtype = network.dtype if weights <= matrices else torch.float32
                precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
                # The root too, or a pass with no backward would leave its weights gathered.
                fully_shard(
                    unit, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=ignored
                )
        empty = [p for p in module.parameters() if p.is_meta]
        _replace(module, {p: torch.empty_like(p.detach(), device=self.device).zero_() for p in empty})

    def _staying(self, module: nn.Module) -> set[nn.Parameter]:
        """On one machine, the experts have already been split as far as they can be."""
        layers = split_experts(module).values() if self.grid.column.size() == 1 else ()
        return {p for experts in layers for p in experts.parameters()}

    def _to_split(self, module: nn.Module, network: Network) -> set[nn.Parameter]:
        """Of the weights that have no values yet, those that FSDP2 takes."""
        weights = {p for p in module.parameters() if p.is_meta} - self._staying(module)
        if isinstance(network, Decoder):
            return weights & {*narrow_matrices(network), network.model.embed_tokens.weight}
        return weights

    def _units(self, module: nn.Module, network: Network) -> list[tuple[nn.Module, DeviceMesh]]:
        """The modules whose weights are gathered together, inner ones first, and over which processes."""
        units = [*reversed(_layers(module)), module]
        if isinstance(network, Decoder) and network.model.embed_tokens.weight is not network.lm_head.weight:
            # It travels in fp32, and the head need not.
            units.insert(0, network.model.embed_tokens)
        experts: list[tuple[nn.Module, DeviceMesh]] = [
            (each, self.grid.column) for each in split_experts(module).values()
        ]
        return experts + [(unit, self.grid.everyone) for unit in units]


def shares_in(module: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Share]:
    """Takes tensors of a module, sharded or not, under their names in it."""
    experts, shares = split_experts(module), {}
    for name, tensor in tensors:
        owner, share = experts.get(name.rpartition(".")[0]), Share.of(tensor)
        shares[name] = share if owner is None else share.within(owner.held.start, owner.total)
    return shares


def _layers(module: nn.Module) -> list[nn.Module]:
    names = {name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    return [
        part for part in module.modules() if isinstance(part, DecoderLayer) or type(part).__name__ in names
    ]


def _replace(module: nn.Module, values: dict[nn.Parameter, Tensor]) -> None:
    """Keeps tied weights tied. It goes through `load_state_dict`, which tells FSDP of the new tensors."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    named = {name: new[p] for name, p in module.named_parameters(remove_duplicate=False) if p in new}
    module.load_state_dict(named, strict=False, assign=True)
