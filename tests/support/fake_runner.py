"""Our scheduler without an engine: the model always says 7, and a test sets the drafts' fate."""

from collections import deque

import torch
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from hpu_specdec.compat.executors import executors
from hpu_specdec.scheduler.messages import StepResult
from tests.support.engine import BLOCK, MAX_LEN, with_fixed_k


class FakeRunner:
    """It is the scheduler's executor too, and keeps one step in flight as the engine does."""

    def __init__(self, target, speculative_config=None, num_blocks=32, **options):
        sizes = {"max_model_len": MAX_LEN, "block_size": BLOCK, "max_num_seqs": 4}
        options = with_fixed_k(options)
        arguments = EngineArgs(
            str(target), speculative_config=speculative_config, dtype="float32", **sizes | options
        )
        config = arguments.create_engine_config()
        self.answers = {"hpu_specdec_num_blocks": num_blocks}
        executors[id(config)] = self
        register_all_kvcache_specs(config)
        spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(999, [], [KVCacheGroupSpec(["layer"], spec)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            log_stats=True,
        )
        init_none_hash(sha256)
        self.num_accepted = 0  # of each request's drafts
        self.outputs, self.draft_stats, self._in_flight = [], [], deque()

    def collective_rpc(self, method, args=()):
        answer = self.answers[method]
        return [answer(*args) if callable(answer) else answer]

    def add(self, name, tokens, max_tokens=50, **options):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        hasher = get_request_block_hasher(BLOCK, sha256)
        request = Request(name, list(tokens), params, None, block_hasher=hasher, **options)
        self.scheduler.add_request(request)
        return request

    def step(self, **news):
        """Return a new plan, and take in the result of the one before. `news` go into its own."""
        plan = self.scheduler.schedule()
        ids = list(plan.num_scheduled_tokens)
        result = StepResult(ids, {key: n for n, key in enumerate(ids)}, **news)
        for key in ids:
            num_drafts = len(plan.scheduled_spec_decode_tokens.get(key, ()))
            is_silent = self.scheduler.requests[key].is_prefill_chunk or key in result.not_finite
            count = 0 if is_silent else 1 + min(self.num_accepted, num_drafts)
            result.sampled_token_ids.append([7] * count)
        self._in_flight.append((plan, result))
        if len(self._in_flight) > 1:
            for batch in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.outputs += batch.outputs
                if stats := batch.scheduler_stats and batch.scheduler_stats.spec_decoding_stats:
                    self.draft_stats.append(stats)
        return plan

    def run(self, steps):
        return [self.step() for _ in range(steps)]

    @property
    def errors(self):
        return {output.request_id: output.stop_reason for output in self.outputs if output.error}
