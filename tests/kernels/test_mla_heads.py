import pytest
import torch

from rlmath.kernels.mla_heads import keys_and_values


@pytest.mark.parametrize(("key_dim", "shared_dim", "value_dim"), [(128, 64, 128), (3, 2, 5)])
def test_keys_values_and_gradients_are_those_of_a_plain_join(key_dim, shared_dim, value_dim, device):
    torch.manual_seed(0)
    inputs = [
        torch.randn(5, *shape).to(device, torch.bfloat16).requires_grad_()
        for shape in ((3, key_dim + value_dim), (1, 8 + shared_dim))
    ]
    expanded, shared = inputs[0], inputs[1][..., 8:]
    plain = torch.cat([expanded[..., :key_dim], shared.expand(-1, 3, -1)], -1), expanded[..., key_dim:]
    upstream = [torch.randn_like(x) for x in plain]
    ours, expected = (
        [*outputs, *torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)]
        for outputs in (keys_and_values(expanded, shared, key_dim), plain)
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
