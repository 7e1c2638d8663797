import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from rlmath.model.layers.projection import project_each


def test_frozen_layers_with_and_without_adapters_match_peft():
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(6, width) for width in (3, 4, 5, 2))
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False), layers)
    x, upstream = torch.randn(7, 6, requires_grad=True), torch.randn(7, 14)
    trained = [x, *(p for p in layers.parameters() if p.requires_grad)]

    ours = torch.cat(project_each(x, layers[:1], layers[1:2], layers[2:]), dim=1)
    theirs = torch.cat([layer(x) for layer in layers], dim=1)

    assert len(trained) == 5
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, trained, upstream) for y in (ours, theirs)))
