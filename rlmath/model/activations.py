"""How many layers can keep their activations for the backward pass, in the memory that is free now."""

import torch
from torch.distributed.tensor import DTensor
from transformers import KimiLinearConfig

from rlmath.kernels.logprobs import CHUNK_ELEMENTS
from rlmath.model.network import Network

# The rest is lost to fragmentation.
USABLE_SHARE = 0.85


def layers_that_fit(network: Network, config: KimiLinearConfig, tokens: int) -> int:
    device, layers = network.device, config.num_hidden_layers
    if device.type != "cuda":
        return layers
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached)

    trained = [p for p in network.parameters() if p.requires_grad]
    layer_weights = sum(p.numel() for p in trained) // layers
    # Gradients and Adam's moments may not exist yet. FSDP2 also gathers two layers, and one's gradient.
    training = 12 * sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in trained)
    gathered = 12 * layer_weights * any(isinstance(p, DTensor) for p in trained)
    logits = 4 * 4 * min(CHUNK_ELEMENTS, tokens * config.vocab_size)
    widened_experts = 4 * config.num_experts * config.moe_intermediate_size * config.hidden_size
    inputs = layers * tokens * 4 * config.hidden_size
    # A layer keeps its activations, and the casts of its trained weights.
    layer = tokens * kept_bytes(config, any(p.dim() == 3 for p in trained)) + 2 * layer_weights
    layer *= network.dtype.itemsize // 2
    # Its backward pass needs as much again.
    spare = free - training - gathered - max(logits, widened_experts) - inputs - layer
    return min(layers, max(0, int(spare // layer)))


def kept_bytes(config: KimiLinearConfig, trains_everything: bool) -> int:
    """A bound on what one token leaves in one layer, in bf16."""
    kda = 30 * config.linear_num_heads * max(128, config.linear_head_dim)
    mla = 12 * config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    inner, hidden, active = config.moe_intermediate_size, config.hidden_size, config.num_experts_per_tok
    pair = 4 * inner + trains_everything * 2 * (inner + hidden)
    sparse = active * pair + 8 * inner * config.n_shared_experts
    # A dense layer among sparse ones is the first, and so the last to be kept.
    feed_forward = sparse if "sparse" in config.mlp_layer_types else 8 * config.intermediate_size
    return max(kda, mla) + feed_forward + 16 * hidden
