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
from rlmath.parallel.grid import Grid
from rlmath.parallel.tensors import Share, local

M = TypeVar("M", bound=nn.Module)


class Sharding:
    """Shards a network in place, and makes copies of it afterwards."""

    def __init__(self, network: Network, grid: Grid, device: torch.device) -> None:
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
        """Leaves zeros in each weight that trains or has no values yet, but for experts that can stay."""
        grid, matrices = self.grid, set(narrow_matrices(network))
        own = {p for p in module.parameters() if p.requires_grad or p.is_meta}
        experts = list(split_experts(module).values())
        routed = {p for each in experts for p in each.parameters()}
        embeddings = [network.model.embed_tokens] if isinstance(network, Decoder) else []
        split = own & (matrices | {each.weight for each in embeddings}) if embeddings else set(own)
        if grid.column.size() == 1:
            split, own = split - routed, own - {p for p in routed if not p.is_meta}
        new = _replace(module, {p: torch.empty_like(p, device="meta", dtype=torch.float32) for p in own})
        split, matrices = {new[p] for p in split}, {new[p] for p in split & matrices}
        ignored = set(module.parameters()) - split

        def shard(unit: nn.Module, mesh: DeviceMesh) -> None:
            """A unit travels in the network's dtype, unless it has more than matrices."""
            dtype = network.dtype if split & set(unit.parameters()) <= matrices else torch.float32
            precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            # The root too, or a pass with no backward would leave its weights gathered.
            fully_shard(
                unit, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=ignored
            )

        untied = [each for each in embeddings if each.weight is not network.output_head.weight]
        for units, mesh in ((experts, grid.column), ([*untied, *reversed(_layers(module))], grid.everyone)):
            for unit in units:
                if split & set(unit.parameters()):
                    shard(unit, mesh)
        shard(module, grid.everyone)
        empty = [p for p in module.parameters() if p.is_meta]
        _replace(module, {p: torch.empty_like(p.detach(), device=self.device).zero_() for p in empty})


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


def _replace(module: nn.Module, values: dict[nn.Parameter, Tensor]) -> dict[nn.Parameter, nn.Parameter]:
    """Keeps tied weights tied. It goes through `load_state_dict`, which tells FSDP of the new tensors."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    named = {name: new[p] for name, p in module.named_parameters(remove_duplicate=False) if p in new}
    module.load_state_dict(named, strict=False, assign=True)
    return new
