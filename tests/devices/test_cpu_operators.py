"""A native replay of each of PyTorch's operators gives what the operator itself does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hpu_specdec.devices.cpu import CPUDevice
from hpu_specdec.ops.sample.noise import gumbel, uniform
from tests.support.operators import Operators

ODD = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-30, -1e-30, 88.5, -100, 3e38])


def inputs(seed, dtype=torch.float32):
    """Floats, floats with odd values among them, integers of any size, and indices below 5."""
    dice = torch.Generator().manual_seed(seed)
    x, y = 3 * torch.randn(2, 6, 5, 700, generator=dice)  # Two threads share so many.
    y[1:3, 2, seed : seed + len(ODD)] = ODD
    y[3, :, 5:9] = 20  # These tie for the highest.
    n = torch.randint(-(2**31), 2**31, x.shape, generator=dice).int()
    return x.to(dtype), y.to(dtype), n, torch.randperm(5, generator=dice)[:4]


def written(x, y, n, i):
    out = x.clone()
    out[1:, :, ::3].mul_(y[:1, :, ::3])
    out[0].fill_(2)
    out[2, 1] = n[0, 0] % 7
    return out.index_copy_(1, i, y[:, :4]), out.new_zeros(3).add_(1)


EXACT = {
    "arithmetic": lambda x, y, n, i: (x + y, x - y[:, :1], x * y[0, 0], x / y, -y, y.abs(), 2 - x),
    "strides": lambda x, y, n, i: (x.mT * y.mT, x[::2, :, ::7] + y[3:, :1, :100], x.mT.reshape(-1)),
    "integers": lambda x, y, n, i: (n + n, n * -77, n // 7, n % 7, n // -3, n % -3, n.abs(), i - 1),
    "bits": lambda x, y, n, i: (n & 85, n | n[0], n ^ n[1], ~n, ~(x > 0), n.bitwise_right_shift(9)),
    "comparisons": lambda x, y, n, i: (x < y, x <= y, y > 0, y >= 0, y == y, y != 0, n < x, i == 2),
    "choices": lambda x, y, n, i: (
        *(torch.where(x > 0, y, -torch.inf), torch.where(x > 0, n, 3), y.masked_fill(x > 0, 1)),
        *(y.clamp(-1, 2), y.clamp_min(0), n.clamp_max(5), torch.minimum(x, y), y.relu()),
        *(y.nan_to_num(), y.nan_to_num(-5.0, 0.0, -torch.inf), y.floor(), y**2),
    ),
    "casts": lambda x, y, n, i: (
        *(x.int(), x.long(), y.bool(), n.float(), n.bool(), n.long(), i.int(), (x > 0).float()),
        *(y.bfloat16(), y.float(), (n % 256).byte(), n.bfloat16()),
    ),
    "new tensors": lambda x, y, n, i: (
        *(torch.arange(700, dtype=torch.int32), torch.arange(9, -4, -3).float(), x.new_ones(2)),
        *(n.new_full((2, 3), -4), torch.full_like(x, -torch.inf), torch.tensor([1.5, 2]).add_(1)),
    ),
    "joins": lambda x, y, n, i: (
        torch.cat([x, y[:, :2]], 1), torch.stack([n, n], -1), F.pad(n, (1, 2, 0, 1), value=7)
    ),
    "writes": written,
    "views": lambda x, y, n, i: (x, x[1:], *[x + 1] * 2, (x + 1)[0], (x + 1).mT, x[:0]),
    "wide integers": lambda x, y, n, i: torch.cat([torch.tensor([2**40]), i]).split([5, 0]),
    "indices": lambda x, y, n, i: (
        *(y.index_select(1, i), n.index_select(2, i.int()), y.mT.index_select(0, i[::2])),
        *(F.embedding(i.view(2, 2), y[0]), y.gather(2, (n % 700).long()[..., :9])),
    ),
    "extremes": lambda x, y, n, i: (
        *(y.amax(2), y.amin(2), y.argmax(2), y.argmax(1, True), n.amax((0, 2)), n.amin(1)),
        *(n.argmax(2), *y.max(2), y.topk(9)[0], x.float().add(n % 1000 / 1e5).topk(9)[1]),
        *((x > 0).sum(2), (n % 9).sum(1, dtype=torch.int32)),
    ),
    "noise": lambda x, y, n, i: uniform(n[0, :, :2], n[1, :, 0], n[2, 0]),
}  # fmt: skip
ROUNDED = {
    "functions": lambda x, y, n, i: (
        *(y.exp(), y.log(), y.log1p(), (x / 1e6).log1p(), y.rsqrt(), y.sqrt(), y.tanh(), x**2.5),
        *(y.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh"), F.softplus(y), y.reciprocal()),
    ),
    "sums": lambda x, y, n, i: (y.sum(2), y.sum(1), x.abs().sum(), x.mean(-1, True), x.cumsum(1)),
    "softmax": lambda x, y, n, i: (y.softmax(2), y.log_softmax(2), x.softmax(1)),
    "layer norm": lambda x, y, n, i: F.layer_norm(x, (700,), y[0, 0], y[0, 1]),
    "products": lambda x, y, n, i: (
        x @ x.mT / 99, x[..., :5] @ x, F.linear(x[0], x[1], x[2, 0, :5]) / 99
    ),
    "updates": lambda x, y, n, i: (
        x.float().index_add(0, i // 2, y[:4].float()),
        x.float().index_reduce(0, i // 2, y[:4].float(), "amax"),
    ),
    "gumbel": lambda x, y, n, i: gumbel(n[0, :, :2], n[1, :, 0], n[2, 0]),
}  # fmt: skip


@pytest.fixture
def graphs():
    graphs = CPUDevice().graphs
    graphs.capturing = True
    return graphs


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EXACT | ROUNDED)
@torch.inference_mode()
def test_a_replay_equals_pytorch(graphs, name, dtype):
    function = (EXACT | ROUNDED)[name]
    graph = graphs.wrap("test", function)
    graph(*inputs(0, dtype))
    arguments = inputs(1, dtype)
    with Operators() as operators:
        found = graph(*arguments)
    assert {operator for operator, _ in operators.calls} == {torch.ops.aten.empty}
    tolerance = 0 if name in EXACT else 2e-6 if dtype == torch.float32 else 1e-2
    floor = 30 * tolerance if name in ("sums", "products") else tolerance
    expected = function(*arguments)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor, equal_nan=True)


def test_an_operator_without_a_kernel_is_left_to_pytorch_and_named(graphs, log):
    def function(x, y, n, i):
        total = torch.add((x + 1).mT.cos(), y.mT, alpha=2).sin_() * 2
        return total, *x.sort(1), x.double().sum().float()

    graph = graphs.wrap("test", function)
    for seed in range(3):
        expected = function(*inputs(seed))
        torch.testing.assert_close(graph(*inputs(seed)), expected, equal_nan=True)
    graphs.on_ready()
    assert "add, cos, sin_, sort" in log.messages[-1]


def test_an_index_out_of_range_is_an_error_and_writes_nothing(graphs):
    table = nn.Module()
    table.register_buffer("rows", (memory := torch.zeros(6))[:3])
    graph = graphs.wrap("test", lambda i: table.rows.index_copy_(0, i, i.float()).sum(), table)
    assert graph(torch.tensor([1])) == 1
    with pytest.raises(IndexError):
        graph(torch.tensor([3]))
    assert graph(torch.tensor([2])) == memory.sum() == 3


@pytest.mark.parametrize("function", [lambda x: x * int(x.sum()), lambda x: x.nonzero()])
def test_what_depends_on_the_data_is_not_frozen(graphs, function):
    graph = graphs.wrap("test", function)
    graph(torch.ones(3))
    with pytest.raises(RuntimeError, match="depends on the data"):
        graph(torch.arange(3.0) / 2)
