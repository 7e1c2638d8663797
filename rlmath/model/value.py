"""PPO's critic network."""

from torch import Tensor, nn

from rlmath.model.batch import Batch
from rlmath.model.copies import trainable_copy
from rlmath.model.network import Network


class ValueNetwork(nn.Module):
    """The starting policy with a scalar head. Under LoRA it is a second adapter on the same frozen base."""

    def __init__(self, policy: Network) -> None:
        super().__init__()
        self.body = trainable_copy(policy)
        self.head = nn.Linear(policy.output_head.weight.shape[1], 1, device=policy.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch: Batch) -> Tensor:
        """The value of the state from which each completion token was drawn."""
        # Not a view, on which FSDP2 cannot safely hang its hook.
        return self.head(self.body.final_states(batch).float())[:, 0].clone()
