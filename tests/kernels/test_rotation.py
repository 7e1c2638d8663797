import pytest
import torch

from rlmath.kernels.gqa_heads import HeadNorms, Heads, enter_heads_torch, enter_heads_triton
from rlmath.kernels.rotation import FusedRotation, Rotation, rotate_torch
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error

# The last is past where a fast cosine would be accurate.
POSITIONS = [0, 7, 250_001]


def draw_rotation(pairs, gain=1.0, pairs_neighbours=False):
    return Rotation(1000 ** -(torch.arange(pairs, device=KERNEL_DEVICE) / pairs), gain, pairs_neighbours)


def as_complex_product(x, positions, rotation):
    """In float64, but for the angles, which Transformers also rounds to fp32."""
    pairs, angles = len(rotation.speeds), (positions[:, None] * rotation.speeds).double()
    places = torch.arange(2 * pairs, device=x.device)
    real, imaginary = places.view(-1, 2).T if rotation.pairs_neighbours else places.view(2, -1)
    by_head = x.double().reshape(len(x), -1, x.shape[-1]).clone()
    turns = rotation.gain * (1j * angles[:, None]).exp()
    turned = torch.complex(by_head[..., real], by_head[..., imaginary]) * turns
    by_head[..., real], by_head[..., imaginary] = turned.real, turned.imag
    return by_head.view(x.shape)


@pytest.mark.parametrize("rotate", [rotate_torch, pytest.param(FusedRotation.apply, marks=needs_triton)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("pairs_neighbours", [False, True])
@pytest.mark.parametrize(("shape", "pairs"), [((64,), 32), ((11, 128), 64), ((3, 24), 5)])
def test_values_and_gradients_match_float64(rotate, dtype, pairs_neighbours, shape, pairs):
    torch.manual_seed(0)
    positions, dim = torch.tensor(POSITIONS, device=KERNEL_DEVICE), shape[-1]
    rotation = draw_rotation(pairs, 1.25, pairs_neighbours)
    wide = torch.randn(3, *shape[:-1], 16 + dim).to(KERNEL_DEVICE, dtype).requires_grad_()
    exact = wide.detach().double().requires_grad_()

    output = rotate(wide[..., 16:], positions, rotation)
    expected = as_complex_product(exact[..., 16:], positions, rotation)
    upstream = torch.randn(output.shape[::-1]).to(output).transpose(0, -1)
    output.backward(upstream), expected.backward(upstream.double())

    assert output.dtype == dtype and relative_error(output, expected) < kernel_tolerance(dtype)
    assert relative_error(wide.grad, exact.grad) < kernel_tolerance(dtype)


@pytest.mark.parametrize("enter", [enter_heads_torch, pytest.param(enter_heads_triton, marks=needs_triton)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "pairs", "has_norms", "is_gated"),
    [(32, 8, 128, 64, True, False), (6, 6, 256, 32, True, True), (9, 3, 24, 12, False, False)],
    ids=["qwen3", "gated", "llama"],
)
def test_a_step_returns_its_queries_and_writes_its_own_cells_alone(
    enter, dtype, heads, key_heads, dim, pairs, has_norms, is_gated
):
    torch.manual_seed(0)
    with KERNEL_DEVICE:
        widths = [heads * dim * (1 + is_gated), key_heads * dim, key_heads * dim]
        q, k, v = torch.randn(3, sum(widths)).to(dtype).split(widths, dim=1)
        x = Heads(q.unflatten(1, (heads, -1))[..., :dim], *(t.unflatten(1, (-1, dim)) for t in (k, v)))
        norms = HeadNorms(torch.randn(dim).to(dtype), torch.randn(dim), 0.1) if has_norms else None
        positions, cells = torch.tensor([POSITIONS, [127, 0, 64]])
        pages = torch.full((2, 64, 2, key_heads, dim), torch.nan, dtype=dtype)
    rotation, (q, k) = draw_rotation(pairs, 1.25), (x.q.double(), x.k.double())
    if has_norms:
        q, k = (t / (t.square().mean(-1, True) + 0.1).sqrt() * w for t, w in [(q, norms.q), (k, norms.k)])

    queries = enter(x, norms, rotation, positions, pages, cells)

    keys, values = pages.flatten(0, 1)[cells].unbind(1)
    assert relative_error(queries, as_complex_product(q, positions, rotation)) < kernel_tolerance(dtype)
    assert relative_error(keys, as_complex_product(k, positions, rotation)) < kernel_tolerance(dtype)
    assert torch.equal(values, x.v) and pages.isfinite().sum() == 2 * values.numel()


@pytest.mark.gpu
def test_a_step_reaches_cells_past_two_billion_elements():
    pages = torch.empty(2**14 + 1, 64, 2, 8, 128, dtype=torch.bfloat16, device="cuda")
    x, last = Heads(*torch.randn(3, 1, 8, 128).to(pages)), torch.tensor([64 * len(pages) - 1]).cuda()
    enter_heads_triton(x, None, draw_rotation(64), 0 * last, pages, last)
    assert torch.equal(pages[-1, -1], torch.cat([x.k, x.v]))
