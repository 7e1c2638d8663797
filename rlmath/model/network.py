"""What training needs of any model: log-probs of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlmath.kernels.logprobs import chunk_rows
from rlmath.kernels.softmax import TokenScores, score_logits_torch
from rlmath.model.batch import Batch


class Network(nn.Module):
    """Computes with the parameters of a Transformers model. Call it as `network(batch, temperature)`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        """Of the operands of matrix products. Trainable parameters are fp32 whatever it is."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def autocast(self) -> torch.autocast:
        # The cache of cast weights would outlive a CUDA graph's capture.
        return torch.autocast(
            self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False
        )

    @property
    def output_head(self) -> Any:
        raise NotImplementedError

    def final_states(self, batch: Batch) -> Tensor:
        """What the output head would read, for each completion token."""
        raise NotImplementedError

    def checkpoint_activations(self) -> None:
        """From now on, keep only each layer's input for the backward pass."""
        raise NotImplementedError


class PaddedNetwork(Network):
    """Any causal LM, through its own forward pass on right-padded rows."""

    def __init__(self, stock: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.stock = stock

    def checkpoint_activations(self) -> None:
        self.stock.activation_checkpointing_enable({"use_reentrant": False})
        # Transformers checkpoints a module only in training mode. Its children stay out of it: no dropout.
        for module in self.stock.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = True

    @property
    def output_head(self) -> Any:
        return self.stock.get_output_embeddings()

    def final_states(self, batch: Batch) -> Tensor:
        return self._at_scored_positions(self.stock.base_model, "last_hidden_state", batch)

    def _at_scored_positions(self, run: Callable[..., Any], field: str, batch: Batch) -> Tensor:
        mask = batch.packing.pad(torch.ones_like(batch.inputs))
        with self.autocast():
            output = run(batch.packing.pad(batch.inputs), attention_mask=mask, use_cache=False)
        return output[field].flatten(0, 1).index_select(0, mask.flatten().nonzero()[batch.scored, 0])

    def forward(self, batch: Batch, temperature: float = 1.0) -> TokenScores:
        # The class's forward, since the warm start points the instance's at this method.
        logits = self._at_scored_positions(partial(type(self.stock).forward, self.stock), "logits", batch)

        def score(part: Tensor, targets: Tensor) -> TokenScores:
            return score_logits_torch(part.float(), targets, temperature)

        rows = chunk_rows(logits.shape[1])
        parts = zip(logits.split(rows), batch.targets.split(rows), strict=True)
        chunks = [checkpoint(score, *part, use_reentrant=False) for part in parts]
        return TokenScores(*map(torch.cat, zip(*chunks, strict=True)))
