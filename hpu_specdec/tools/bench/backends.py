"""The back ends that are compared: vLLM in some configuration, and `transformers`."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.settings import ENTRY
from hpu_specdec.devices import Device, device_class
from hpu_specdec.tools.bench.plan import BenchPlan, Configuration
from hpu_specdec.training.stepping import submit

# These are the graph families that do each kind of work. All others do bookkeeping.
_WORK = {
    "draft": ("draft_input", "draft", "lookup", "ingest"),
    "verify": ("target", "head"),
    "sampling": ("sampler", "logprobs"),
}
_DRAFTER_SETTINGS = {"adaptive", "lookup", "tree_nodes", "draft_vocab_size", "spool", "watch"}
_PEER_DRAFTS = 7
_PROFILED_STEPS = 8


@dataclass
class Answer:
    """Its tokens arrive in bursts: one burst for each step."""

    began: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)  # the time of each burst
    bursts: list[int] = field(default_factory=list)  # the length of each

    def add(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.arrivals.append(time.perf_counter())
        self.bursts.append(len(tokens))


class VllmBackend:
    """All engines run in this process, so that none leaves threads spinning against another."""

    def __init__(self, plan: BenchPlan, configuration: Configuration, max_len: int) -> None:
        self.temperature, self.max_tokens = plan.temperature, plan.max_tokens
        block_size = plan.engine.get("block_size", device_class().limits.block_size)
        rows = max(plan.concurrency)
        max_len = plan.max_model_len or max_len
        defaults: dict[str, Any] = {
            "max_model_len": max_len,
            "max_num_seqs": rows,
            "enable_prefix_caching": False,  # Prompts come round again, and the peers have none.
            "language_model_only": True,
            "use_tqdm_on_load": False,
        }
        if not plan.engine.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
            # It takes no more blocks than it needs, since the engines may share the device.
            defaults["num_gpu_blocks_override"] = 1 + rows * cdiv(max_len, block_size)
        extra = plan.engine.get("additional_config", {})
        settings = extra.get(ENTRY, {}) | configuration.settings
        if configuration.method is None:
            settings = {key: settings[key] for key in settings.keys() - _DRAFTER_SETTINGS}
        ours = {
            "dtype": plan.dtype,
            "speculative_config": _speculation(plan, configuration),
            "additional_config": extra | {ENTRY: settings},
        }
        self.llm = LLM(plan.target, **defaults | plan.engine | ours)
        self._engine = self.llm.llm_engine

    def describe(self) -> dict[str, str]:
        device = self._on_device(lambda device: device.describe())
        return device | {"dtype": str(self._engine.model_config.dtype)}

    def answer(self, prompts: Sequence[list[int]], seed: int) -> list[Answer]:
        """Run all the prompts at once."""
        answers = []
        for number, prompt in enumerate(prompts):
            answers.append(Answer())
            self._submit(number, prompt, seed + number, self.max_tokens)
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                answer = answers[int(output.request_id)]
                answer.add(output.outputs[0].token_ids[len(answer.tokens) :])  # type: ignore
        self._drain()
        return answers

    def profile(self, prompts: Sequence[list[int]]) -> dict[str, float]:
        """Time a step by kind of work. This waits for every graph, so it is a run of its own."""
        for number, prompt in enumerate(prompts):
            self._submit(number, prompt, number, None)
        started: set[str] = set()
        while len(started) < min(
            len(prompts), self._engine.vllm_config.scheduler_config.max_num_seqs
        ):
            started |= {output.request_id for output in self._engine.step()}

        self._on_device(lambda device: _swap_stopwatch(device, defaultdict(float)))
        began = time.perf_counter()
        for _ in range(_PROFILED_STEPS):
            self._engine.step()
        elapsed = time.perf_counter() - began
        seconds = self._on_device(lambda device: _swap_stopwatch(device, None))
        host = elapsed - sum(seconds.values())
        self._engine.abort_request([str(number) for number in range(len(prompts))])
        self._drain()

        split = {work: sum(seconds.pop(name, 0) for name in _WORK[work]) for work in _WORK}
        split |= {"other graphs": sum(seconds.values()), "host": host}
        return {work: total / _PROFILED_STEPS for work, total in split.items()}

    def _submit(self, number: int, prompt: list[int], seed: int, max_tokens: int | None) -> None:
        limit: Any = {"max_tokens": max_tokens, "ignore_eos": max_tokens is None}
        params = SamplingParams(temperature=self.temperature, seed=seed, **limit)
        submit(self.llm, number, prompt, params)

    def _drain(self) -> None:
        """A step that was started past the last answer's end belongs to this back end's time."""
        self._engine.step()
        self._on_device(lambda device: device.synchronize())

    def _on_device(self, function: Callable[[Device], Any]) -> Any:
        """Call it on every rank, and return the first one's result."""
        return self.llm.collective_rpc(lambda worker: function(worker.device))[0]


def _swap_stopwatch(device: Device, stopwatch: defaultdict[str, float] | None) -> Any:
    device.synchronize()
    before, device.graphs.stopwatch = device.graphs.stopwatch, stopwatch
    return before


def _speculation(plan: BenchPlan, configuration: Configuration) -> dict[str, Any] | None:
    drafts = {"num_speculative_tokens": configuration.drafts}
    if configuration.method == "ngram":
        return {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 8, **drafts}
    if configuration.method is None:
        return None
    method = {"method": configuration.method, "draft_sample_method": plan.draft_sample_method}
    if configuration.in_fp8:
        method["quantization"] = "fp8"
    return {
        "model": plan.head if configuration.needs_head else configuration.head,
        **method,
        **drafts,
    }


class TransformersBackend:
    """`transformers.generate` on the host, one request at a time."""

    def __init__(self, plan: BenchPlan, configuration: Configuration, dtype: torch.dtype) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(plan.target, dtype=dtype)
        # These override the model's own generation config, so that it samples as vLLM does.
        self._options: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if temperature := plan.temperature:
            self._options.update(do_sample=True, temperature=temperature, top_k=0, top_p=1.0)
        if configuration.name.endswith("lookup"):
            self._options["prompt_lookup_num_tokens"] = _PEER_DRAFTS
        self._options["max_new_tokens"] = plan.max_tokens

    def answer(self, prompts: Sequence[list[int]], seed: int) -> list[Answer]:
        torch.manual_seed(seed)
        return [self._generate(torch.tensor([prompt])) for prompt in prompts]

    def _generate(self, ids: torch.Tensor) -> Answer:  # [1, prompt length]
        streamer, mask = _Streamer(), torch.ones_like(ids)
        self._model.generate(ids, attention_mask=mask, streamer=streamer, **self._options)
        return streamer.answer


class _Streamer:
    def __init__(self) -> None:
        self.answer, self._past_prompt = Answer(), False

    def put(self, tokens: torch.Tensor) -> None:  # first the prompt, then each burst
        if self._past_prompt:
            self.answer.add(tokens.flatten().tolist())
        self._past_prompt = True

    def end(self) -> None:
        pass
