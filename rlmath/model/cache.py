"""What decoding remembers: a slot of KDA state per sequence, and pages of MLA latents."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import KimiLinearConfig

from rlmath.kernels.kda_recurrence import JOURNAL_LENGTH

PAGE_SIZE = 64


class Cache:
    """Each tensor is [layers of its kind, slots or pages, ...], and starts uninitialised."""

    def __init__(
        self, config: KimiLinearConfig, slots: int, pages: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        kda, mla = config.layer_types.count("linear_attention"), config.layer_types.count("full_attention")
        heads, dim = config.linear_num_heads, config.linear_head_dim
        with torch.device(device):
            self.state = torch.empty(kda, slots, heads, dim, dim)
            self.journal = torch.empty(kda, slots, heads, JOURNAL_LENGTH, 3, dim)
            self.counts = torch.empty(kda, slots, heads, dtype=torch.int32)
            self.tails = torch.empty(
                kda, slots, config.linear_conv_kernel_dim - 1, 3 * heads * dim, dtype=dtype
            )
            self.pages = torch.empty(
                mla, pages, PAGE_SIZE, config.kv_lora_rank + config.qk_rope_head_dim, dtype=dtype
            )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())

    def clear_slot(self, slot: int) -> None:
        self.state[:, slot] = 0
        self.tails[:, slot] = 0
        self.counts[:, slot] = 0

    def fork(self, slot: int, page: int, new_slots: Tensor, new_pages: Tensor, in_step_with: int) -> None:
        """Copies a prefilled slot, and the page that it will write to next.

        A step is fastest when all its rows flush together. So the new journals are padded to the length of
        a running slot's, with entries that change nothing: no key, no correction, and a decay of 1.
        """
        self.counts[:, new_slots] = self.counts[:, in_step_with, None].clone()
        self.journal[:, new_slots] = (torch.arange(3, device=self.journal.device) == 2).float()[:, None]
        self.state[:, new_slots] = self.state[:, slot, None].clone()
        self.tails[:, new_slots] = self.tails[:, slot, None].clone()
        self.pages[:, new_pages] = self.pages[:, page, None].clone()


class Prefill(NamedTuple):
    """Where a packed forward pass leaves its state."""

    cache: Cache
    slots: Tensor
    """One per sequence."""
    cells: Tensor
    """One per token: page * PAGE_SIZE + offset."""


@dataclass(frozen=True)
class Rows:
    """The sequences that take one decoding step."""

    slots: Tensor
    ages: Tensor
    """Steps taken since the fork."""
    positions: Tensor
    lengths: Tensor
    """Tokens of context, the new one included."""
    cells: Tensor
    """Where the new token's latent goes."""
    table: Tensor
    """[rows, pages]: each sequence's pages, in order."""


MixerStep = Callable[[Tensor, Cache, Rows], Tensor]
"""Takes one normalised token a row, and returns what to add to the residual stream."""
