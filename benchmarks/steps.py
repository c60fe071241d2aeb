"""What one step costs SmolLM2-135M-Instruct in float32, each figure against its yardstick.

    python benchmarks/steps.py

The two sides of a ratio take turns, and each is the median of its times. A ratio is the median
of the rounds' own, with their quartiles.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median, quantiles
from unittest.mock import patch

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["VLLM_SKIP_WARMUP"] = "true"  # Few of the shapes are used, and a median hides a capture.

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.buckets.shapes import Shape
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.config.widths import DraftPlan, proposers_of
from hpu_specdec.models.attention.paged import PagedAttention
from hpu_specdec.ops.attention.metadata import build_attention_metadata
from hpu_specdec.ops.input_batch import BlockList, block_list
from hpu_specdec.ops.layout import TokenLayout
from hpu_specdec.ops.sample.truncation import SMALL_TOP_K, cutoff, truncate, truncate_small
from hpu_specdec.runner.batch import Batch, ModelInput, ScheduledRequest
from hpu_specdec.runner.states.requests import RequestState
from hpu_specdec.training.stepping import flush_ends

BLOCKS = 1400


def compare(title: str, *sides: Callable[[], object], rounds: int = 15) -> None:
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, own in zip(sides, times, strict=True):
            began = time.perf_counter()
            seconds = side()  # It may have timed a part of its own work.
            own.append(1000 * (seconds if type(seconds) is float else time.perf_counter() - began))
    first, second = map(median, times)
    low, ratio, high = quantiles((a / b for a, b in zip(*times, strict=True)), n=4)
    spread = f"{ratio:.2f}x ({low:.2f} to {high:.2f})"
    print(f"| {title} | {first:.1f} | {second:.1f} | {spread} |", flush=True)


class Engine:
    def __init__(
        self, drafts: int, blocks: int = BLOCKS, target: str = DEMO_TARGET, **options
    ) -> None:
        head = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": drafts}
        self.llm = LLM(
            target,
            max_model_len=4096,
            max_num_seqs=128,
            num_gpu_blocks_override=blocks,
            speculative_config=head if drafts else None,
            additional_config={"hpu_specdec": FIXED_K},
            use_tqdm_on_load=False,
            **options,
        )
        # Once collected, it would end the process group, which vLLM's layers need.
        self.llm.llm_engine.engine_core._finalizer.detach()
        self.runner = self.llm.collective_rpc(lambda worker: worker.runner)[0]
        self.num_blocks = blocks
        # Untouched pages would all be one page of zeros.
        for cache in self.runner.written_tensors():
            cache.zero_()

    def serve(self, *adapters: LoRARequest | None) -> float:
        """The seconds of a whole step of the engine, with a new request for each adapter."""
        engine, params = self.llm.llm_engine, SamplingParams(temperature=0, ignore_eos=True)
        params.max_tokens, started, times = None, set(), []
        for number, adapter in enumerate(adapters):
            [prompt] = self.llm.renderer.render_cmpl([{"prompt_token_ids": [*range(100, 230)]}])
            engine.add_request(str(number), prompt, params, lora_request=adapter)
        while len(started) < len(adapters):
            started |= {output.request_id for output in engine.step()}
        for _ in range(20):
            began = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - began)
        engine.abort_request(list(started))
        flush_ends(self.llm)
        return median(times)

    def rows(self, count: int, context: int, width: int) -> list[ScheduledRequest]:
        """Each with blocks of its own, all in the null slot, which is put at `context`."""
        blocks = -(-(context + width) // self.runner.block_size)
        assert count * blocks < self.num_blocks
        requests = [
            RequestState(
                "", SamplingParams(temperature=0), block_ids=[*range(first, first + blocks)]
            )
            for first in range(1, count * blocks + 1, blocks)
        ]
        self.runner.tables.num_computed_tokens[0] = context
        return [ScheduledRequest(request, context, width) for request in requests]

    def step(self, count: int, context: int) -> None:
        for batch in self.runner.batcher.decodes(
            self.rows(count, context, self.runner.widths[-1].num_nodes)
        ):
            self.runner.decode(batch, DraftPlan(proposers=proposers_of(self.runner.config)))

    def verify(self, context: int) -> None:
        """A step without its drafter: the target, its head and the choice of tokens."""
        runner = self.runner
        [batch] = runner.batcher.decodes(self.rows(1, context, runner.widths[-1].num_nodes))
        inputs = self.inputs(batch)
        runner.sampler(batch, inputs, runner.forward(batch, inputs))

    def inputs(self, batch: Batch) -> ModelInput:
        """With no drafts made, so that every token of a request is its last one."""
        if batch.shape.query_len == 1:
            return self.runner.inputs.for_decode(batch)
        return self.runner.propose(batch, DraftPlan())

    def attention(self, rows: list[ScheduledRequest]) -> Callable[[], object]:
        """Through every layer's cache, as a step goes."""
        runner, width = self.runner, rows[0].num_tokens
        needed = sum(map(runner.batcher.num_blocks, rows))
        batch = runner.batcher.build_decode(Shape(len(rows), width, needed), rows)
        inputs = self.inputs(batch)
        layout, blocks = inputs.layout, inputs.blocks
        attn_metadata = build_attention_metadata(
            layout, blocks, len(rows), runner.block_size, torch.float32
        )
        inputs = [torch.randn(len(rows) * width, size) for size in (576, 192, 192)]
        return lambda: [
            layer.attend(*inputs, attn_metadata) for layer in runner.target.attention.values()
        ]


def first_step_reduce(engine: Engine, length: int) -> None:
    """The unreduced pass takes every row through the layer, and the last through the head."""
    drafter, size = engine.runner.drafter, engine.runner.block_size
    head, tokens = drafter.head, torch.randint(49152, (1, length), dtype=torch.int32)
    aux_hidden_states = torch.randn(length, drafter.aux_hidden_size)
    listed = torch.arange(length // size, dtype=torch.int32)
    blocks = block_list(listed + 1, listed * 0, listed * size)
    chunk = engine.runner.batcher.prefill_buckets.largest.query_len

    def layout(start: int, width: int) -> TokenLayout:
        positions = torch.arange(start, start + width, dtype=torch.int32)
        return TokenLayout(positions * 0, positions, positions, positions + size)

    def through(start: int, width: int) -> torch.Tensor:
        places, own = layout(start, width), slice(start, start + width)
        listed, [cache] = BlockList(blocks.data[:, : own.stop // size]), drafter.attention.values()
        metadata = build_attention_metadata(places, listed, 1, size, torch.float32, None, True)
        attends = [partial(cache.attend, attn_metadata=metadata)]
        return head(tokens[0, own], head.fuse(aux_hidden_states[own]), places.positions, attends)[0]

    def unreduced() -> None:
        finals = [through(start, chunk) for start in range(0, length, chunk)]
        drafts["unreduced"] = int(head.lm_head(finals[-1][-1:]).argmax())

    def reduced() -> None:
        for start in range(0, length, chunk):
            own = slice(start, start + chunk)
            drafter._write_cache(tokens[:, own], layout(start, chunk), None, aux_hidden_states[own])
        drafts["reduced"] = int(head.lm_head(through(length - 1, 1)).argmax())

    drafts: dict[str, int] = {}
    compare(f"Drafter's prefill of {length:,}, reduce off against on", unreduced, reduced, rounds=7)
    assert drafts["unreduced"] == drafts["reduced"]


def truncation(rows: int, top_k: int, kind: str, search: Callable) -> None:
    logits, ones = torch.randn(rows, 128_256) * 3, torch.ones(rows)
    limits, top_p, min_p = top_k * ones, 0.9 * ones, 0 * ones

    def ours() -> None:
        if top_k <= SMALL_TOP_K:
            truncate_small(logits, ones, limits, top_p, min_p)
            return
        cut = truncate(logits, ones, limits, min_p, torch.tensor([False]), search)
        truncate(cut, ones, top_p, min_p, torch.tensor([True]), search)

    def sort() -> None:
        apply_top_k_top_p_pytorch(logits.clone(), limits.int(), top_p)

    title = f"Top-k of {top_k} and top-p on {rows} rows of 128k, vLLM's sort against {kind}"
    compare(title, sort, ours, rounds=5)


def first_tokens(engine: Engine) -> None:
    """The yardstick gives each request a pass of its own."""
    params, batcher = SamplingParams(temperature=0, max_tokens=1), engine.runner.batcher

    def generate(prefill_batch_sizes: list[int]) -> None:
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(49152, (32, 20)).tolist()]
        with patch.object(batcher, "prefill_batch_sizes", prefill_batch_sizes):
            engine.llm.generate(prompts, params, use_tqdm=False)

    sides = partial(generate, [1]), partial(generate, batcher.prefill_batch_sizes)
    compare("First tokens of 32 prompts of 20, a pass each against batched", *sides, rounds=7)


@torch.inference_mode()
def main() -> None:
    plain, fast = Engine(0), Engine(3)
    stored = plain.runner.target.model.named_buffers()
    # Floats are summed at the speed of the memory, whatever their bits mean.
    weights = [each.view(torch.float32) for name, each in stored if name.endswith("panels")]
    print("| Figure | ms | Yardstick, ms | Ratio |\n|---|---|---|---|")

    whole = partial(fast.serve, None), partial(plain.serve, None)
    compare("A whole step with 3 drafts at 150 tokens, against a plain one", *whole, rounds=41)
    compare(
        "Plain step at 200 tokens, against reading the weights",
        partial(plain.step, 1, 200),
        lambda: [weight.sum() for weight in weights],
    )
    for context in (200, 4000):
        title = f"Verify of 3 drafts at {context:,} tokens, against a plain step"
        compare(title, partial(fast.verify, context), partial(plain.verify, context))

    [row] = fast.rows(1, 4000, 4)
    apart, together = fast.attention([row._replace(num_tokens=1)] * 4), fast.attention([row])
    title = "Attention at 4,000 tokens, 4 separate rows against one verify"
    compare(f"{title}: the CPU's kernels", apart, together)
    caches = list(fast.runner.target.attention.values())
    with patch.object(type(caches[0]), "attend_drafts", PagedAttention.attend_drafts):
        compare(f"{title}: both gathering their blocks, as on a Gaudi", apart, together)
    first_step_reduce(fast, 2048)

    step = partial(fast.step, 1)
    compare("A step at 4,000 tokens, against 400", partial(step, 4000), partial(step, 400))
    many, few = (partial(fast.step, count, 200) for count in (120, 12))
    compare("A step of 120 rows, against 12", many, few, rounds=5)
    for title, big, small in [
        ("4,000 tokens, against 400", (1, 4000), (1, 400)),
        ("120 rows, against 12", (120, 200), (12, 200)),
    ]:
        peaks = [fast.runner.device.peak_memory(partial(fast.step, *n)) for n in (big, small)]
        print(f"| Working memory at {title} | | | {peaks[0] / peaks[1]:.2f}x |")
    for rows in (4, 64):
        truncation(rows, 20, "portable operators", cutoff)
        truncation(rows, 500, "portable operators", cutoff)
        truncation(rows, 500, "the CPU's kernel", fast.runner.device.kernels.cutoff)
    first_tokens(fast)


if __name__ == "__main__":
    main()
