"""The learner's weights, as an engine reads them."""

import gc

import torch

from rlmath.model.copies import CastView
from rlmath.model.decoder import Decoder
from rlmath.model.network import Network
from rlmath.model.policy import Policy


class SamplingWeights:
    def __init__(self, policy: Policy) -> None:
        self._policy, self.device = policy, policy.network.device
        self.are_gathered = policy.sharding is not None
        """If so, each `current` is a new copy, which must be dropped before an update."""
        is_cast = isinstance(policy.network, Decoder) and not self.are_gathered
        self._casts = CastView(policy.network) if is_cast else None

    def current(self) -> Network:
        """Under FSDP2 every process must call it together."""
        if self._policy.sharding:
            return self._policy.sharding.gather()
        if self._casts is None:
            return self._policy.network
        self._casts.refresh()
        return self._casts.network

    def reclaim(self) -> None:
        """Hands the GPU memory that an engine has let go of back to the update."""
        if self.device.type == "cuda":
            if self.are_gathered:
                gc.collect()
            torch.cuda.empty_cache()
