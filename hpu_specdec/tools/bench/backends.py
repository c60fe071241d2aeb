"""The back ends that are compared: vLLM in some configuration, and `transformers`."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.settings import ENTRY, FIXED_K
from hpu_specdec.devices import Device, device_class
from hpu_specdec.tools.bench.args import BenchArgs
from hpu_specdec.training.stepping import submit

# These are the graph families that do each kind of work. All others do bookkeeping.
_WORK = {
    "draft": ("draft_input", "draft", "lookup", "ingest"),
    "verify": ("target", "head"),
    "sampling": ("sampler", "logprobs"),
}
_DRAFTER_SETTINGS = {*FIXED_K, "history", "tree_nodes", "draft_vocab_size", "spool", "watch"}
_PEER_DRAFTS = 7
_PROFILED_STEPS = 8


class Turn(NamedTuple):
    """One request of a conversation."""

    prompt: list[int]
    schema: dict[str, Any] | None = None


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

    def __init__(self, args: BenchArgs, name: str, max_len: int) -> None:
        self._args = args
        block_size = args.engine.get("block_size", device_class().limits.block_size)
        rows = max(args.concurrency)
        defaults: dict[str, Any] = {
            "max_model_len": max_len,
            "max_num_seqs": rows,
            "enable_prefix_caching": args.replay is not None,  # The peers have none.
            "language_model_only": True,
            "use_tqdm_on_load": False,
        }
        if not args.engine.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
            # It takes no more blocks than it needs, since the engines may share the device.
            defaults["num_gpu_blocks_override"] = 1 + rows * cdiv(max_len, block_size)
        extra = args.engine.get("additional_config", {})
        speculation, settings = args.speculation(name)
        # A configuration has only what its name or the engine's arguments ask for.
        settings = FIXED_K | extra.get(ENTRY, {}) | settings
        if not speculation:
            settings = {key: settings[key] for key in settings.keys() - _DRAFTER_SETTINGS}
        ours = {
            "dtype": args.dtype,
            "speculative_config": speculation or None,
            "additional_config": extra | {ENTRY: settings},
        }
        self.llm = LLM(args.target, **defaults | args.engine | ours)
        self._engine = self.llm.llm_engine

    def describe(self) -> dict[str, str]:
        device = self._on_device(lambda device: device.describe())
        return device | {"dtype": str(self._engine.model_config.dtype)}

    def answer(self, conversations: Sequence[Sequence[Turn]], seed: int) -> list[Answer]:
        """Run all the conversations at once. Each sends a turn when its last has been answered."""
        turns = [turn for conversation in conversations for turn in conversation]
        *firsts, _ = starts = list(accumulate(map(len, conversations), initial=0))
        answers = [Answer() for _ in turns]

        def send(number: int) -> None:
            (prompt, schema), answers[number] = turns[number], Answer()
            options = {"structured_outputs": StructuredOutputsParams(json=schema)} if schema else {}
            most = self._args.max_tokens
            self._submit(number, prompt, seed=seed + number, max_tokens=most, **options)

        for number in firsts:
            send(number)
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                answer = answers[number := int(output.request_id)]
                answer.add(output.outputs[0].token_ids[len(answer.tokens) :])  # type: ignore
                if output.finished and number + 1 not in starts:
                    send(number + 1)
        self._drain()
        return answers

    def forget(self) -> None:
        """Empty the prefix cache and the history, since the prompts are about to come again."""
        self.llm.reset_prefix_cache()

    def profile(self, prompts: Sequence[list[int]]) -> dict[str, float]:
        """Time a step by kind of work. This waits for every graph, so it is a run of its own."""
        for number, prompt in enumerate(prompts):
            self._submit(number, prompt, seed=number, max_tokens=None, ignore_eos=True)
        started: set[str] = set()
        running = min(len(prompts), self._engine.vllm_config.scheduler_config.max_num_seqs)
        while len(started) < running:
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

    def _submit(self, number: int, prompt: list[int], **options: Any) -> None:
        params = SamplingParams(temperature=self._args.temperature, **options)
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


class TransformersBackend:
    """`transformers.generate` on the host, one request at a time."""

    def __init__(self, args: BenchArgs, name: str, dtype: torch.dtype) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(args.target, dtype=dtype)
        # These override the model's own generation config, so that it samples as vLLM does.
        self._options: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if temperature := args.temperature:
            self._options.update(do_sample=True, temperature=temperature, top_k=0, top_p=1.0)
        if name.endswith("lookup"):
            self._options["prompt_lookup_num_tokens"] = _PEER_DRAFTS
        self._options["max_new_tokens"] = args.max_tokens

    def answer(self, conversations: Sequence[Sequence[Turn]], seed: int) -> list[Answer]:
        torch.manual_seed(seed)
        return [self._generate(torch.tensor([turn.prompt])) for [turn] in conversations]

    def _generate(self, ids: torch.Tensor) -> Answer:  # [1, prompt length]
        answer, calls, mask = Answer(), count(), torch.ones_like(ids)

        def put(tokens: torch.Tensor) -> None:  # first the prompt, then each burst
            if next(calls):
                answer.add(tokens.flatten().tolist())

        streamer = SimpleNamespace(put=put, end=lambda: None)
        self._model.generate(ids, attention_mask=mask, streamer=streamer, **self._options)
        return answer
