"""The CPU's kernels and graph replay."""

import ctypes
import os
import subprocess
import sys
from copy import deepcopy
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hpu_specdec.devices.cpu import CPUDevice, container
from hpu_specdec.devices.layers import FP8Linear, RMSNorm, Rotary
from hpu_specdec.ops.attention.flat import FlatKernels, flat_attention
from hpu_specdec.ops.attention.metadata import AttentionMetadata
from hpu_specdec.ops.finite import LARGEST
from hpu_specdec.ops.fp8 import FP8
from tests.support.devices import wide
from tests.support.operators import Operators


@pytest.fixture
def kernels():
    return import_module("hpu_specdec.devices.cpu.linear")


@pytest.fixture
def device():
    device = CPUDevice()
    device.graphs.capturing = True
    return device


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 3), (37, 19), (64, 2500)])
def test_linear(kernels, shape, stored):
    weight, bias = torch.randn(shape).to(stored).float(), torch.randn(shape[0])
    layer, x = kernels.PanelLinear(weight, bias), torch.randn(shape[1], 70).T
    assert layer.panels.dtype == stored, "a weight is halved only if nothing is lost"
    expected, whole = (x.double() @ weight.double().T + bias).float(), layer(x)
    torch.testing.assert_close(whole, expected, atol=1e-5 * shape[1] ** 0.5, rtol=1e-5)
    for rows in range(1, 18):  # A row's sums do not depend on its neighbours.
        assert torch.equal(layer(x[:rows]), whole[:rows])


@pytest.mark.parametrize("group_size", [0, 16])
def test_linear_in_fp8(kernels, group_size):
    codes = torch.arange(37 * 40).remainder(254).byte()
    codes = (codes + (codes >= 127)).view(37, 40).view(FP8)  # Every code but the two for NaN.
    scales = torch.rand(37, 3 if group_size else 1) / 100
    plain, x = FP8Linear(codes, scales, group_size, bias=torch.randn(37)), torch.randn(11, 40)
    layer = kernels.PanelLinear.of_fp8(plain)
    assert layer.panels.itemsize == 1
    torch.testing.assert_close(layer(x), plain(x), atol=1e-4, rtol=1e-5)
    layer.bias = None
    torch.testing.assert_close(layer(torch.eye(40)), plain.dequantised().T, atol=0, rtol=1e-6)


def test_small_layers(device):
    plain = nn.ModuleList([RMSNorm(8, 1e-5), Rotary(torch.rand(50, 8))])
    nn.init.normal_(plain[0].weight)
    device.load_module(fused := deepcopy(plain))
    heads, positions = torch.randn(5, 40)[:, 8:32], torch.tensor([0, 3, 49, 7, 7]).int()
    for values in (heads, heads.unflatten(1, (3, 8))):
        torch.testing.assert_close(fused[1](positions, values), plain[1](positions, values))
    torch.testing.assert_close(fused[0](values), plain[0](values))

    from hpu_specdec.devices.cpu.layers import FusedSiluAndMul

    gates = torch.cat([torch.linspace(-80, 80, 9999), torch.tensor([-1e9, 1e9, torch.nan])])
    found = FusedSiluAndMul()(torch.cat([gates, torch.full_like(gates, 2)]).unsqueeze(0))[0]
    expected = 2 * nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(found, expected, atol=0, rtol=5e-7, equal_nan=True)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_graph_of_our_kernels_alone_replays_no_operator(device, is_ours):
    def block(layers, x):
        for layer in layers:
            first, second = layer(x).chunk(2, 1)
            x = x + first + (second if is_ours else second.clone())
        return x, x + x

    graph = device.graphs.wrap("test", block)
    for _ in range(2):  # Other weights and inputs, at other addresses.
        layers, x = nn.ModuleList(nn.Linear(8, 16) for _ in range(4)), torch.randn(3, 8)
        expected = block(layers, x)
        device.load_module(layers)
        torch.testing.assert_close(graph(layers, x), expected)
    with Operators() as operators:
        graph(layers, x)
    assert ({op for op, _ in operators.calls} <= {torch.ops.aten.empty}) == is_ours
    torch.testing.assert_close(graph(layers, x.T.contiguous().T), expected)
    assert device.counters.graphs == {"test": 1}


def test_a_replay_runs_no_python_and_sees_its_state(device):
    table, calls = nn.Module(), []
    table.register_buffer("total", torch.zeros(2))

    def add(a, b, scale):
        calls.append(scale)
        return table.total.add_((a - b) * scale).clone()

    graph, ones = device.graphs.wrap("test", add, table), torch.ones(2)
    assert graph(ones, ones, 1).tolist() == [0, 0]
    assert graph(3 * ones, ones, 1).tolist() == [2, 2]
    table.total += 10
    assert graph(2 * ones, ones, 1).tolist() == [13, 13]
    assert graph(2 * ones, ones, 5).tolist() == [18, 18]
    assert calls == [1, 5] and device.counters.graphs == {"test": 2}


def test_a_tensor_that_would_go_stale_is_refused(device):
    hidden = torch.ones(3)
    with pytest.raises(RuntimeError, match="neither an argument nor part of its state"):
        device.graphs.wrap("test", lambda x: x + hidden)(torch.ones(3))


def test_a_read_is_a_snapshot(device):
    table = torch.ones(2)
    pending = device.read(table)
    table += 1
    assert pending().tolist() == [1, 1]


def test_peak_memory(device):
    def work():
        for _ in range(5):
            torch.ones(2**20, dtype=torch.uint8)

    assert 2**20 <= device.peak_memory(work) < 2**20 + 2**10


@pytest.mark.parametrize("block_size", [16, 6])
@pytest.mark.parametrize("fused", [True, False])
def test_flat_attention(device, block_size, fused):
    """Row 0 has one block, row 1 has two, and row 2 is padding."""
    queries, (keys, values) = torch.randn(3, 2, 4, 8), torch.randn(2, 10, block_size, 8)
    pages, req_indices = torch.tensor([[1, 6], [4, 9], [2, 7]]), torch.tensor([0, 1, 1]).int()
    bias = torch.zeros(3, 2, block_size)
    bias[2, 0, 3:] = bias[2, 1, 4:] = -torch.inf
    # These must stay in row 0. A cache holds no NaN, but a query may.
    queries[0, 0, :2], queries[0, 1, 0], values[1] = torch.nan, 3e38, LARGEST
    if fused:
        caches = keys.view(-1, 8), values.view(-1, 8), torch.tensor([0, 5 * block_size])
        rest = pages[:, 0].contiguous(), bias, req_indices, [], None, 0.5, None
        output = device.kernels.paged[torch.float32].attend(queries.view(6, -1), *caches, *rest)
        output = output.view_as(queries)
    else:
        metadata = AttentionMetadata(None, None, bias, req_indices, torch.eye(3)[:, req_indices])
        output = flat_attention(
            queries, [iter([keys[pages], values[pages]])], metadata, 0.5, FlatKernels()
        )

    expected = nn.functional.scaled_dot_product_attention(
        queries[1].transpose(0, 1),
        *(cache[pages[1:].T].flatten(1, 2) for cache in (keys, values)),
        torch.cat([bias[1], bias[2]], 1),
        scale=0.5,
        enable_gqa=True,
    )
    torch.testing.assert_close(output[1], expected.transpose(0, 1))
    assert not output[2].any()


@wide
def test_loading_the_kernels_keeps_the_number_of_threads():
    code = "import torch, hpu_specdec.devices.cpu.kernels; assert torch.get_num_threads() == 1"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True
    )


def test_no_library_starts_threads_within_another_ones(kernels):
    assert ctypes.CDLL("libgomp.so.1").omp_get_max_active_levels() == 1


@pytest.mark.parametrize(
    ("files", "memory", "cores"),
    [
        ({}, 10**6, 8),
        ({"memory.max": "max", "cpu.max": "max 100000"}, 10**6, 8),
        (
            {"memory.max": "900", "memory.current": "500", "cpu.max": "250000 100000"}
            | {"memory.stat": "active_file 7\ninactive_file 200"},
            607,
            2,
        ),
        (
            {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "500"}
            | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100"}
            | {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            500,
            1,
        ),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 10**6, 8),
    ],
)
def test_a_containers_limits(tmp_path, monkeypatch, files, memory, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(container, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    assert (CPUDevice.capacities(0)[0].free_bytes, container.num_cores()) == (memory, cores)
