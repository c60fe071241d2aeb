"""Whether the defaults pay for SmolLM2-135M-Instruct, and whether the server knows it.

    python benchmarks/payoff.py load [REQUESTS ...]    # chat, against plain and each fixed k
    python benchmarks/payoff.py headless [REQUESTS ...]  # the same and edits, without a head
    python benchmarks/payoff.py mixed                  # edits beside chat, with and without budgets
    python benchmarks/payoff.py traffic                # edits straight after other traffic
    python benchmarks/payoff.py rest                   # what a rest does to the head's drafts

The engines serve the same requests and take turns of one step, so that a drifting machine slows
them alike. An engine's clock stands still during the others' turns. Two of them are plain, and
their ratio shows what noise is left. The throughput is over whole rounds, each of which waits for
its slowest request. The latency is the mean time of a request, as its client sees it.
"""

import gc
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import torch
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.runner.metrics import speed_up
from hpu_specdec.runner.worker import HPUWorker
from hpu_specdec.scheduler import policy
from hpu_specdec.tools.bench.prompts import BUILT_IN
from hpu_specdec.training.stepping import submit

MAX_DRAFTS = 4  # as in the README
LOOKUP = "ngram_gpu"
GREEDY = SamplingParams(temperature=0, max_tokens=128)
WEIGHTS: dict[str, torch.Tensor] = {}
CHAT, EDITS = BUILT_IN["chat"], BUILT_IN["edit"]


def share_weights(worker: HPUWorker, warm_up=HPUWorker.compile_or_warm_up_model):
    """Where its weights happen to lie can make an engine 3% quicker, so all have the same ones."""
    for name, weight in worker.get_model().named_buffers():
        if name.endswith("panels"):
            weight.data = WEIGHTS.setdefault(name, weight.data)
    return warm_up(worker)


HPUWorker.compile_or_warm_up_model = share_weights


class Engine:
    def __init__(self, head: str | None = None, k: int = MAX_DRAFTS, **settings) -> None:
        drafter = {"method": head} if head == LOOKUP else {"method": "eagle3", "model": head}
        self.llm = LLM(
            DEMO_TARGET,
            max_model_len=512,
            max_num_seqs=32,
            num_gpu_blocks_override=1 + 32 * 8,
            enable_prefix_caching=False,
            speculative_config=head and drafter | {"num_speculative_tokens": k},
            additional_config={"hpu_specdec": settings},
            use_tqdm_on_load=False,
        )
        # Once collected, it would end the process group, which the other engines need.
        self.llm.llm_engine.engine_core._finalizer.detach()
        [self.worker] = self.llm.collective_rpc(lambda worker: worker)
        self.worker.device.timestamp = lambda: self._clock + time.perf_counter() - self._began
        self._clock, self._began, self.has_plain_steps = 0.0, 0.0, True
        # First-use costs are not timed: new pages, and a collection that walks all the engines.
        with torch.inference_mode():
            for tensor in self.worker.runner.written_tensors():
                tensor.zero_()
        self.llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)
        gc.freeze()
        self.reset()

    def reset(self) -> None:
        self.seconds, self.texts, self.num_tokens = 0.0, {}, 0
        self.waited = 0.0  # by all the clients together
        self.take_metrics()

    def take_metrics(self) -> Counter:
        return Counter(dict(self.worker.hpu_specdec_take_metrics()))

    def serve(self, rounds: list[list[str]], params: SamplingParams) -> Iterator[bool]:
        """A round's requests are sent at once, when all those of the round before have ended."""
        engine, tokenizer = self.llm.llm_engine, self.llm.get_tokenizer()
        for number, questions in enumerate(rounds):
            self.llm.reset_prefix_cache()  # Any history would have these very answers.
            chats = [[{"role": "user", "content": question}] for question in questions]
            prompts = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_dict=False
            )
            for index, prompt in enumerate(prompts):
                submit(self.llm, 100 * number + index, prompt, params)
            while engine.has_unfinished_requests():
                for output in engine.step():
                    tokens = list(output.outputs[0].token_ids)
                    self.num_tokens += len(tokens) - len(self.texts.get(output.request_id, ()))
                    self.texts[output.request_id] = tokens
                yield True
            engine.step()  # One may have been started past the last answer's end.

    def take_turn(self, steps: Iterator[bool]) -> bool:
        """Return whether there is more to do."""
        never = patch.object(policy, "STEPS_BETWEEN_PLAIN_STEPS", (2**30, 2**30))
        with nullcontext() if self.has_plain_steps else never:
            waiting = self.llm.llm_engine.get_num_unfinished_requests()
            self._began = time.perf_counter()
            has_more = next(steps, False)
            seconds = time.perf_counter() - self._began
        self._clock, self.seconds = self._clock + seconds, self.seconds + seconds
        self.waited += seconds * (waiting or self.llm.llm_engine.get_num_unfinished_requests())
        return has_more


def fixed(head: str, k: int, lookup: bool = False, has_plain_steps: bool = False) -> Engine:
    """At its best, a fixed k has no plain steps, which only serve to measure its speed-up."""
    engine = Engine(head, k, adaptive=False, lookup=lookup)
    engine.has_plain_steps = has_plain_steps
    return engine


def run(engines: dict[str, Engine], rounds: list[list[str]], params=GREEDY) -> None:
    """The turn goes to the engine that is furthest behind."""
    serving = {engine: engine.serve(rounds, params) for engine in engines.values()}
    for engine in serving:
        engine.reset()
    while serving:
        engine = min(serving, key=lambda each: each.num_tokens)
        if not engine.take_turn(serving[engine]):
            del serving[engine]


def compare(title: str, engines: dict[str, Engine], rounds: list[list[str]]) -> None:
    run(engines, rounds[: len(rounds) // 3])  # A server has seen its traffic before.
    run(engines, rounds)
    first, second, *_ = engines.values()
    plain, waited = (first.seconds + second.seconds) / 2, (first.waited + second.waited) / 2
    print(f"\n{title}: plain decoding gives {first.num_tokens / plain:.0f} tokens a second\n")
    print("| Engine | Throughput | Latency | It reports | Acceptance length |\n" + "|---" * 5 + "|")
    for name, engine in engines.items():
        assert engine.texts == first.texts, f"{name} has changed a text"
        assert not engine.worker.hpu_specdec_stats()["captures_after_warmup"]
        since = engine.take_metrics()
        ratios = plain / engine.seconds, waited / engine.waited, speed_up(since)
        cells = " | ".join(f"{ratio:.3f}x" for ratio in ratios)
        print(f"| {name} | {cells} | {length(since):.2f} |", flush=True)


def length(since: Counter) -> float:
    decodes = sum(count for key, count in since.items() if key[0] == "decodes")
    return since[("decoded_tokens",)] / decodes if decodes else 1


def random_head(folder: Path) -> str:
    path = Path(shutil.copytree(DEMO_HEAD, folder / "random")) / "model.safetensors"
    weights, dice = load_file(path), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if weight.dim() == 2:
            weights[name] = (0.02 * torch.randn(weight.shape, generator=dice)).to(weight.dtype)
    save_file(weights, path)
    return str(path.parent)


def compare_chat(engines: dict[str, Engine], sizes: tuple[str, ...]) -> None:
    for size in map(int, sizes or (1, 2, 4, 8, 16, 32)):
        questions, count = cycle(CHAT), max(16 // size, 3) + 3 * (size in (4, 8))
        compare(f"{size} at once", engines, [list(islice(questions, size)) for _ in range(count)])


def load(folder: Path, *sizes: str) -> None:
    random = random_head(folder)
    engines = {"Plain": Engine(), "Plain again": Engine()}
    engines |= {"Defaults": Engine(DEMO_HEAD), "Defaults, random head": Engine(random)}
    engines |= {f"k = {k}": fixed(DEMO_HEAD, k) for k in (1, 2)}
    engines["k = 2 with lookup"] = fixed(DEMO_HEAD, 2, lookup=True)
    engines["k = 3, with plain steps"] = fixed(DEMO_HEAD, 3, has_plain_steps=True)
    compare_chat(engines, sizes)


def headless(_: Path, *sizes: str) -> None:
    engines = {"Plain": Engine(), "Plain again": Engine(), "Defaults": Engine(LOOKUP, 32)}
    engines["With an empty history"] = Engine(LOOKUP, 32, history="all")
    compare_chat(engines, sizes)
    compare("One edit", engines, [[edit] for edit in EDITS])
    compare("2 edits beside 2 chats", engines, [[*EDITS[n::4], *CHAT[n::4]] for n in range(4)] * 2)


def mixed(_: Path) -> None:
    engines = {"Plain": Engine(), "Plain again": Engine(), "Defaults": Engine(DEMO_HEAD)}
    with patch("hpu_specdec.scheduler.costs.prunes_drafts", return_value=False):
        engines["Defaults, without budgets"] = Engine(DEMO_HEAD)
    engines["k = 4 with lookup"] = fixed(DEMO_HEAD, 4, lookup=True)
    for edits, chats, count in [(2, 2, 8), (2, 6, 4), (1, 0, 8)]:
        kinds = (cycle(EDITS), edits), (cycle(CHAT), chats)
        rounds = [[q for own, n in kinds for q in islice(own, n)] for _ in range(count)]
        compare(f"{edits} edits beside {chats} chats", engines, rounds)


def traffic(_: Path) -> None:
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in "abc"}}
    json = GREEDY.clone()
    json.structured_outputs = StructuredOutputsParams(json=schema | {"required": list("abc")})
    before = {"Nothing": ([], GREEDY), "Chat": ([[each] for each in CHAT[:4]], GREEDY)}
    before["JSON"] = [[each] for each in CHAT], json
    before["16 sampled chats at once"] = [[*CHAT, *CHAT]], SamplingParams(seed=0, max_tokens=128)
    print("| Before | Acceptance length of each edit |\n|---|---|")
    for name, (rounds, params) in before.items():
        engine, lengths = Engine(DEMO_HEAD), []
        run({name: engine}, rounds, params)
        for edit in EDITS[:3]:
            run({name: engine}, [[edit]])
            lengths.append(f"{length(engine.take_metrics()):.2f}")
        print(f"| {name} | {', '.join(lengths)} |", flush=True)


def rest(_: Path) -> None:
    """The head rests for 48 steps, and drafts in the next 8."""
    print("| After a rest, the head | First drafts accepted |\n|---|---|")
    for name in ("catches up", "finds zeros in the gap"):
        engine, plans = Engine(DEMO_HEAD), cycle([0] * 48 + [4] * 8)
        runner, core = engine.worker.runner, engine.llm.llm_engine.engine_core.engine_core
        adaptive_k = core.scheduler.draft_policy.adaptive_k
        adaptive_k.choose = lambda *_, plans=plans: DraftPlan(next(plans), ("eagle3",))
        if name != "catches up":
            runner.backlog._drafter = SimpleNamespace(
                ingest=lambda _: None, backlog_states=runner.drafter.backlog_states
            )
        since: Counter = Counter()
        for question in CHAT * 4:
            with torch.inference_mode():
                for cache in next(iter(runner.drafter.attention.values())).caches:
                    cache.zero_()
            run({name: engine}, [[question]])
            since += engine.take_metrics()
        print(f"| {name} | {since['accepted_drafts', '0']} of {since['drafts', '0']} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {each.__name__: each for each in (load, headless, mixed, traffic, rest)}[sys.argv[1]](
            Path(name), *sys.argv[2:]
        )
