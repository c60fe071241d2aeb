"""A real vLLM engine in the test's own process, driven a step at a time."""

import gc
import os
import random
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle
from typing import ClassVar, NamedTuple
from unittest.mock import patch

from vllm import LLM, SamplingParams, envs

from hpu_specdec.config.settings import ENTRY, FIXED_K
from hpu_specdec.devices.cpu.heap import return_freed_memory
from tests.support.checkpoints.models import VOCAB

MAX_LEN, BLOCK = 128, 16


class Verify(NamedTuple):
    known: int  # tokens of the request before the drafts
    drafts: list


@dataclass
class Answer:
    id: str
    prompt: list
    tokens: list = field(default_factory=list)
    bursts: list = field(default_factory=list)  # tokens brought by each step
    verifies: list = field(default_factory=list)
    trees: list = field(default_factory=list)  # each verify's depth, and the parent of each draft
    cached: int = 0
    finish_reason: str | None = None
    given: object = None  # the prompt as vLLM was given it
    output: object = None  # vLLM's latest


def prompt(length, seed=0, vocab=VOCAB):
    return random.Random(f"{length}/{seed}").choices(range(vocab), k=length)


def speculation(folder, k=3, method="eagle3", **options):
    return {"method": method, "model": str(folder), "num_speculative_tokens": k, **options}


def with_fixed_k(options):
    """These are an engine's options, in which `adaptive` and `lookup` are off unless given."""
    extra = options.get("additional_config", {})
    return options | {"additional_config": extra | {ENTRY: FIXED_K | extra.get(ENTRY, {})}}


def force_plans(engine, *plans):
    """From now on, adaptive k chooses these in turn."""
    plans = cycle(plans)
    engine.scheduler.draft_policy.adaptive_k.choose = lambda *_: next(plans)


def release_closed_engines():
    """glibc keeps freed memory, and the largest test's would add to that of every later one."""
    gc.collect()
    gc.freeze()  # What is left was imported or is kept, and walking it again takes a second.
    return_freed_memory()


class Engine:
    open: ClassVar[set] = set()  # fixtures.py closes these after their test or their module.

    def __init__(self, target, speculative_config=None, warm=False, **options):
        """Unless `warm`, graphs are captured at first use, which spares those never used.

        Adaptive k would make the drafts depend on the clock, so it is on only if a test asks.
        """
        options = with_fixed_k(options) if speculative_config else options
        defaults = {
            "dtype": "float32",
            "max_model_len": MAX_LEN,
            "block_size": BLOCK,
            "max_num_seqs": 8,
            "num_gpu_blocks_override": 256,
            "use_tqdm_on_load": False,
        }
        envs.disable_envs_cache()  # An earlier engine has frozen vLLM's view of the environment.
        with patch.dict(os.environ, VLLM_SKIP_WARMUP=str(not warm)):
            self.llm = LLM(str(target), speculative_config=speculative_config, **defaults | options)
        # Collected at some later time, it would end the process groups of every other engine.
        self.llm.llm_engine.engine_core._finalizer.detach()
        self.open.add(self)
        self.target = target
        self.k = (speculative_config or {}).get("num_speculative_tokens", 0)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.answers = {}
        self.preemptions = 0
        self.watching = True  # Watching the drafts reads the device.
        self._numbers = count()
        if hasattr(self.core.model_executor, "driver_worker"):  # Else it is in another process.
            self.worker = self.core.model_executor.driver_worker.worker
            self.runner = self.worker.runner
            self._watch()

    def close(self):
        self.open.discard(self)
        self.core.model_executor.shutdown()
        vars(self).clear()

    def _watch(self):
        """Note preemptions, and the drafts that are really proposed."""
        runner, update_states = self.runner, self.runner.update_states

        def watched_update(plan):
            self.preemptions += len(plan.preempted_req_ids)
            return update_states(plan)

        runner.update_states = watched_update
        if self.k:
            runner.propose = partial(self._watch_drafts, runner.propose)
            runner.read_drafts = partial(self._unwatched, runner.read_drafts)

    def _unwatched(self, function, *args):
        with patch.object(self, "watching", False):
            return function(*args)

    def _watch_drafts(self, propose, batch, drafts):
        inputs = propose(batch, drafts)
        if self.watching:
            tokens, parents = inputs.input_ids.tolist(), inputs.tree.parents.tolist()
            positions = inputs.layout.positions.tolist()[:: batch.shape.query_len]
            lengths = inputs.input_batch.query_lens.tolist()
            for request, *own, position, length in zip(
                batch.requests, tokens, parents, positions, lengths, strict=False
            ):
                if answer := self.answer_of(request.state.req_id):
                    drafts, above = (each[1:length] for each in own)
                    answer.verifies.append(Verify(position + 1, drafts))
                    answer.trees.append((request.num_tokens - 1, above))
        return inputs

    def answer_of(self, internal_id):
        return self.answers.get(internal_id.partition("-")[0])

    @property
    def all_stats(self):
        return self.llm.collective_rpc("hpu_specdec_stats")

    @property
    def stats(self):
        return self.all_stats[0]

    @property
    def busy(self):
        return self.llm.llm_engine.has_unfinished_requests()

    def add(self, tokens, max_tokens=24, priority=0, lora=None, salt=None, **sampling):
        """A prompt with images is a dict, as vLLM takes it."""
        given = tokens if isinstance(tokens, dict) else {"prompt_token_ids": list(tokens)}
        [rendered] = self.llm.renderer.render_cmpl([given | {"cache_salt": salt}])
        answer = Answer(f"r{next(self._numbers)}", rendered["prompt_token_ids"], given=given)
        self.answers[answer.id] = answer
        sampling = {"temperature": 0, "ignore_eos": True, "detokenize": False} | sampling
        self.llm.llm_engine.add_request(
            answer.id,
            rendered,
            SamplingParams(max_tokens=max_tokens, **sampling),
            lora_request=lora,
            priority=priority,
        )
        return answer

    def abort(self, answer):
        self.llm.llm_engine.abort_request([answer.id])
        answer.finish_reason = "abort"

    def step(self, times=1):
        for _ in range(times):
            for output in self.llm.llm_engine.step():
                answer, completion = self.answers[output.request_id], output.outputs[0]
                answer.bursts.append(len(completion.token_ids) - len(answer.tokens))
                answer.tokens = list(completion.token_ids)
                answer.output = output
                answer.cached = output.num_cached_tokens
                answer.finish_reason = completion.finish_reason

    def drain(self):
        for _ in range(5000):
            if not self.busy:
                self.step(3)  # The worker hears of the last requests' end a step late.
                return
            self.step()
        raise AssertionError("the engine does not finish")

    def run(self, prompts, max_tokens=24, **sampling):
        answers = [self.add(tokens, max_tokens, **sampling) for tokens in prompts]
        self.drain()
        return answers


def assert_drafts(head, answers, every=1):
    """Every draft that the engine made is the one that the cache-free reference makes."""
    checked = 0
    for answer in answers:
        tokens = answer.prompt + answer.tokens
        reference = head.drafter(tokens)
        for known, drafts in answer.verifies[::every]:
            if known < len(tokens):  # Else the step was in flight as the request ended.
                assert drafts == reference(known, len(drafts)), f"{answer.id} after {known} tokens"
                checked += len(drafts)
    assert checked, "no draft was made"
