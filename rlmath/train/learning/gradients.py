"""The gradients of a sharded module, in the weights that FSDP2 does not average over all processes."""

import torch.distributed as dist
from torch import Tensor, nn

from rlmath.model.experts.split import split_experts
from rlmath.model.sharding import shares_in
from rlmath.parallel.tensors import Share, local


class ShardedGradients:
    """Every process calls each of its methods."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def average(self) -> None:
        """After the last backward pass. Each gradient is then the mean of the processes' own."""
        for experts in split_experts(self.module).values():
            for parameter in experts.parameters():
                if parameter.grad is not None:
                    # It has seen the tokens of all the peers.
                    local(parameter.grad).div_(experts.peers.size)
        if copies := [share.rows for share in self._shares() if not share.is_split]:
            total = nn.utils.parameters_to_vector(copies)
            dist.all_reduce(total)
            for copy, part in zip(copies, total.split([each.numel() for each in copies]), strict=True):
                copy.copy_(part.view_as(copy) / dist.get_world_size())

    def clip(self, max_norm: float) -> Tensor:
        """As `clip_grad_norm_`, which cannot add up tensors that are split in different ways."""
        shares = self._shares()
        counted = [share.rows for share in shares if share.is_split or dist.get_rank() == 0]
        squares = nn.utils.get_total_norm(counted).square().to(shares[0].rows.device)
        dist.all_reduce(squares)
        scale = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1)
        for share in shares:
            share.rows.mul_(scale)
        return squares.sqrt()

    def _shares(self) -> list[Share]:
        grads = [(name, p.grad) for name, p in self.module.named_parameters() if p.grad is not None]
        return list(shares_in(self.module, grads).values())
