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
from vllm import EngineArgs

from hpu_specdec.devices.cpu import CPUDevice, container
from hpu_specdec.devices.layers import Experts, FP8Linear, RMSNorm, Rotary
from hpu_specdec.ops.attention.flat import FlatKernels, flat_attention
from hpu_specdec.ops.attention.metadata import AttentionMetadata
from hpu_specdec.ops.finite import LARGEST
from hpu_specdec.ops.fp8 import FP8
from hpu_specdec.ops.layers import add_lora
from tests.support.devices import DEVICE, wide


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


@pytest.mark.parametrize("is_native", [True, False])
def test_one_program_serves_layers_that_are_alike_and_several_join(device, is_native):
    def block(layer, x):
        first, second = layer(x).chunk(2, 1)
        return x + first + (second.relu() if is_native else second.sin())

    def both(run, layers, x):
        return x, run(layers[1], run(layers[0], x))

    layers = nn.ModuleList(nn.Linear(8, 16) for _ in range(2))
    plain, graph = deepcopy(layers), device.graphs.wrap("test", block)
    device.load_module(layers)
    joined = device.graphs.join("test", lambda x: both(graph, layers, x))
    for x in torch.randn(3, 8), torch.randn(3, 8), torch.randn(8, 3).T:
        launches = device.counters.launches
        torch.testing.assert_close(joined(x), both(block, plain, x))
    assert device.counters.launches - launches == (1 if is_native else 2)
    assert device.counters.graphs == {"test": 1}


def test_a_large_head_is_rounded_and_takes_new_weights_in_place(device):
    def new_head(stored):
        return nn.Sequential(nn.Linear(40, 500), nn.Linear(500, 330)).to(stored).float()

    head, x = new_head(torch.bfloat16), torch.randn(7, 40)
    device.load_head(head)
    assert [layer.panels.dtype for layer in head] == [torch.float32, torch.int8]
    graph = device.graphs.wrap("test", head.forward, head)
    graph(x)
    expected = (fresh := new_head(torch.float32))(x)
    device.stage_weights(head, fresh)()
    assert 0 < (graph(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("tokens", [1, 70])
def test_lora_reads_only_each_tokens_own_adapter(device, tokens):
    matrices = [(torch.randn(12, 300), torch.randn(12, size)) for size in (200, 37)]
    mask = torch.arange(tokens).remainder(3).unsqueeze(1) == torch.arange(12) // 4
    mask[:, 8:] = False  # So a third of the tokens have no adapter.
    output, inputs = torch.randn(tokens, 237), torch.randn(tokens, 300)
    expected = add_lora(output, inputs, mask, matrices)
    for a, b in matrices:
        a[8:] = b[8:] = torch.nan
    found = device.kernels.add_lora(output, inputs, mask, matrices)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("first_expert", [0, 2])
def test_experts(device, first_expert):
    """One expert has more tokens than the cache holds at once, and one has none."""
    parts = ([nn.Linear(*sizes) for _ in range(4)] for sizes in [(3000, 10), (5, 3000)])
    plain = nn.ModuleList([Experts(*parts, first_expert=first_expert)])
    device.load_module(tuned := deepcopy(plain))
    chosen = torch.stack([torch.full((110,), 2), torch.tensor([0, 1, 4, 5, 7] * 22)], 1)
    inputs = torch.randn(110, 3000), chosen, torch.rand(110, 2)
    torch.testing.assert_close(tuned[0](*inputs), plain[0](*inputs))


@pytest.mark.parametrize(("size", "block_size"), [(64, 32), (72, 128)])
def test_a_long_chunk_attends_as_pytorch_does(device, size, block_size):
    queries, (keys, values) = torch.randn(100, 6, size), torch.randn(2, 2, 8, block_size, size)
    block_ids = torch.tensor([3, 1, 7, 4, 0])
    places, end = torch.arange(5 * block_size), 4 * block_size - 3
    mask = torch.where(places <= torch.arange(end - 100, end).unsqueeze(1), 0, -torch.inf)
    caches = keys.view(-1, size), values.view(-1, size), torch.tensor([0, 8 * block_size])
    rest = block_ids, mask, None, [], None, size**-0.5, None
    listed = (cache[:, block_ids].flatten(1, 2) for cache in (keys, values))
    expected = nn.functional.scaled_dot_product_attention(
        queries.transpose(0, 1), *listed, mask, enable_gqa=True
    )
    # The buckets are coarse because a block of padding is not read, whatever the mask says.
    keys[:, 0], mask[:, -block_size:] = torch.nan, 0
    found = device.kernels.paged[torch.float32].attend(queries.flatten(1), *caches, *rest)
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype": "bfloat16"}, torch.bfloat16),
        ({"kv_cache_dtype": "bfloat16"}, torch.bfloat16),
        ({"quantization": "fp8_per_channel"}, torch.bfloat16),
    ],
)
def test_the_default_dtype_is_the_fast_one(target, options, dtype):
    config = EngineArgs(str(target), **options).create_engine_config()
    assert config.model_config.dtype == (dtype if DEVICE == "cpu" else torch.bfloat16)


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
