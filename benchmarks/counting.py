"""Counting the products and launches of the runner's own step, on tensors without data."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.utils.torch_utils import set_default_torch_dtype

from hpu_specdec.config.limits import Limits
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.config.widths import DraftPlan, proposers_of
from hpu_specdec.devices import Device
from hpu_specdec.devices.graphs import Graphs
from hpu_specdec.devices.layers import Experts
from hpu_specdec.drafters.heads.loader import HeadLoader
from hpu_specdec.drafters.mtp.families import DeepSeekHead
from hpu_specdec.drafters.weights import draft_config
from hpu_specdec.models.experts import SparseMoE
from hpu_specdec.ops.experts import Routing, route
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.spec_decode_runner import HPUSpecDecodeModelRunner
from hpu_specdec.runner.states.requests import RequestState


class Chip(NamedTuple):
    flops: float  # a second, in matrix products
    bandwidth: float  # bytes a second
    # These seconds are reported from a Gaudi 2, in JChen-318/gaudi2-single-card-vllm.
    gap: float = 1e-6  # between two kernels
    call: float = 0.13e-3  # of the host, for a small graph
    upload: float = 17e-6


REGION_CALLS = 0.55 / 0.13  # A region of several layers is reported to cost as much as this many.


class Product(NamedTuple):
    flops: int
    size: int  # the bytes of its operands and its result
    family: str  # of its graph
    weight: torch.Tensor | None  # if it is a linear layer's


class Step(NamedTuple):
    work: list[Product]
    launches: Counter[str]  # by the family of the graph

    def device_seconds(self, chip: Chip, cards: int = 1) -> float:
        products = sum(max(p.flops / chip.flops, p.size / chip.bandwidth) for p in self.work)
        return products / cards + 2 * len(self.work) * chip.gap

    def in_fp8(self, is_converted: Callable[[Product], bool]) -> "Step":
        """Halve the bytes of some of the linear layers' weights."""
        work = [
            p._replace(size=p.size - p.weight.nbytes // 2)
            if p.weight is not None and is_converted(p)
            else p
            for p in self.work
        ]
        return self._replace(work=work)

    def host_seconds(self, chip: Chip) -> float:
        regions, read = self.launches["target"], 1
        calls = self.launches.total() - regions + read + regions * REGION_CALLS
        return calls * chip.call + chip.upload


class Products(TorchDispatchMode):
    def __init__(self, work: list[Product], family: str) -> None:
        super().__init__()
        self.work, self.family = work, family

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator._opname in ("linear", "matmul"):
            flops = 2 * result.numel() * args[0].shape[-1]
        elif operator._opname == "scaled_dot_product_attention":
            flops = 4 * result.numel() * args[1].shape[2]
        else:
            return result
        tensors = [arg for arg in (*args, result) if isinstance(arg, torch.Tensor)]
        weight = args[1] if operator._opname == "linear" else None
        self.work.append(Product(flops, sum(t.nbytes for t in tensors), self.family, weight))
        return result


class BusiestRank(torch.nn.Module):
    """The experts of the rank that has the most to read, if tokens choose theirs independently.

    The model is built with the sizes of one rank, and so with a slice of every expert. Under expert
    parallelism the rank has whole experts instead, each of which is `ranks` such slices.
    """

    def __init__(self, experts: Experts, routing: Routing, ranks: int) -> None:
        super().__init__()
        self.choice = len(experts.downs), routing, ranks
        self.gate_up, self.down = experts.gate_ups[0].weight, experts.downs[0].weight

    def forward(self, hidden, chosen, weights):
        experts, visits = self.busiest(len(hidden), *self.choice)
        slices = round(experts * self.choice[-1])
        for weight in (self.gate_up, self.down):
            inputs = hidden.new_empty(round(visits / experts), weight.shape[1])
            torch.nn.functional.linear(inputs, weight.repeat(slices, 1))
        return hidden

    @staticmethod
    @cache
    def busiest(tokens: int, count: int, routing: Routing, ranks: int) -> tuple[float, float]:
        """The mean number of that rank's experts that are chosen, and of tokens that they get."""
        logits = torch.randn(200 * tokens, count, generator=torch.Generator().manual_seed(0))
        chosen = route(logits, routing, torch.zeros(count))[0].view(200, -1)
        visits = torch.zeros(200, count).scatter_add(1, chosen, torch.ones(chosen.shape))
        by_rank = visits.unflatten(1, (ranks, -1))
        experts, rank = (by_rank > 0).sum(2).max(1)
        return experts.float().mean().item(), by_rank[range(200), rank].sum(1).mean().item()


class CountingGraphs(Graphs):
    compile_only = clear = None

    def _wrap(self, family, function, state):
        def run(*args):
            self.device.step.launches[family] += 1
            with Products(self.device.step.work, family):
                return function(*args)

        return run


class Counting(Device):
    """A device without data, which notes the products and the launches of a step."""

    describe = peak_memory = read = stage_weights = None

    def __init__(self, limits: Limits, ranks: int) -> None:
        super().__init__()
        self.limits, self.ranks, self.graphs = limits, ranks, CountingGraphs(self)
        self.step = Step([], Counter())

    def free_memory(self):
        return 2**40

    def load_module(self, model):
        for moe in [each for each in model.modules() if isinstance(each, SparseMoE)]:
            moe.experts = BusiestRank(moe.experts, moe.routing, self.ranks)
        model.to("meta")

    def zeros(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def upload(self, tensor):
        return tensor.to("meta")


def empty_head(loader, target):
    model = loader._vllm_config.model_config
    with torch.device("meta"):
        head = loader._family(loader._vllm_config)._empty_head(model.max_model_len)
    head.process_weights_after_loading()
    head.kv_scales = [(1.0, 1.0)] * head.config.layers
    return head.to("meta").to(model.dtype)


def empty_mtp_head(config, target):
    with torch.device("meta"), set_default_torch_dtype(config.model_config.dtype):
        head = DeepSeekHead.build(draft_config(config))[0]
    head.kv_scales = [(1.0, 1.0)]
    return head


def traced_runner(
    target: str,
    speculation: dict | None,
    limits: Limits,
    nodes: int | None = None,
    expert_ranks: int = 1,
    settings: dict = FIXED_K,
    **options,
) -> HPUModelRunner:
    config = EngineArgs(
        target,
        load_format="dummy",
        skip_tokenizer_init=True,
        block_size=limits.block_size,
        max_num_seqs=128,
        speculative_config=speculation,
        additional_config={"hpu_specdec": settings | {"tree_nodes": nodes}},
        language_model_only=True,
        **options,
    ).create_engine_config()
    config.load_config.device = "meta"
    with (
        set_current_vllm_config(config),
        patch.object(HeadLoader, "load", empty_head),
        patch("hpu_specdec.drafters.mtp.drafter._load", empty_mtp_head),
        patch.object(parallel_state, "_EP", parallel_state.get_tp_group()),  # Both have one rank.
        patch.dict(rotary_embedding._ROPE_DICT, clear=True),  # vLLM shares these between models.
    ):
        runner = (HPUSpecDecodeModelRunner if speculation else HPUModelRunner)(
            config, Counting(limits, expert_ranks)
        )
    runner.initialize_kv_cache(num_blocks=1)
    return runner


def step(runner: HPUModelRunner, rows: int, end: int, plan: DraftPlan | None = None) -> Step:
    """Count a decode whose rows end at position `end`."""
    request = RequestState("", SamplingParams(temperature=0), block_ids=[0] * end)
    runner.device.step = Step([], Counter())
    row = runner.scheduled_decode(
        request, end - runner.widths[-1].num_nodes, 1 + runner.config.num_speculative_tokens
    )
    plan = plan or DraftPlan(proposers=proposers_of(runner.config))
    for batch in runner.batcher.decodes([row] * rows, plan.budget):
        runner.decode(batch, plan)
    return runner.device.step
