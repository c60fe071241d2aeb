"""The host's record of requests: which slot and which KV blocks each one has."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec

from hpu_specdec.config.snapshots import NULL_SNAPSHOT
from hpu_specdec.runner.sample.flags import SamplingFlags, sampling_flags
from hpu_specdec.scheduler.history import NO_TAGS, CorpusTags
from hpu_specdec.scheduler.messages import StepPlan

# No request gets this slot, so padding may use it, as it uses vLLM's null block.
NULL_SLOT = 0


@dataclass
class RequestState:
    req_id: str
    sampling_params: SamplingParams
    seed: int = 0
    flags: SamplingFlags = SamplingFlags.NONE
    num_prompt_tokens: int = 0
    lora_version: int | None = None  # of its adapter, as `LoRAManager.hold` gave it
    corpus_tags: CorpusTags = NO_TAGS
    slot: int = NULL_SLOT
    # The prompt, and after a preemption the output so far as well.
    prefill_token_ids: list[int] = field(default_factory=list)
    images: Sequence[MultiModalFeatureSpec] = ()
    # `Images.add_request` works out the next three from those.
    spans: Sequence[range] = ()  # as `bidirectional_spans` gives them
    mrope_positions: Tensor | None = None  # [3, prefill tokens]
    mrope_delta: int = 0
    block_ids: list[int] = field(default_factory=list)
    num_cached_tokens: int = 0  # found in the prefix cache when it got its slot
    snapshot: int = NULL_SNAPSHOT  # of the recurrent state after those tokens
    first_position: int = 0  # where it starts: after those tokens, unless some must run again
    # This is exact during prefill. Afterwards it counts the drafts in flight as accepted.
    num_computed_tokens: int = 0
    num_decoded_tokens: int = 0  # that have reached the host since it got its slot
    grammar_drafts: Sequence[int] = ()  # that its grammar has been shown for its next step, marked
    # While the prompt's logprobs are being computed, these are the reads that will bring them.
    prompt_logprobs: list[Callable[[], Tensor]] | None = None

    @property
    def num_wanted_tokens(self) -> int:
        """Those that it may still have, by `max_tokens`."""
        length = len(self.prefill_token_ids) + self.num_decoded_tokens
        return max(self.num_prompt_tokens + (self.sampling_params.max_tokens or 0) - length, 0)

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed_tokens < len(self.prefill_token_ids)


class RequestStates(dict[str, RequestState]):
    """Follows the scheduler. A request keeps its slot until it finishes or is preempted."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self.free_slots = list(range(config.scheduler_config.max_num_seqs, NULL_SLOT, -1))
        # Every rank seeds this alike, so that ranks agree on requests that bring no seed.
        seed = f"{config.model_config.seed}/{config.parallel_config.data_parallel_index}"
        self._seeds = random.Random(seed)

    def update_states(self, plan: StepPlan) -> list[RequestState]:
        """Apply one step's changes, and return the requests that were given a slot."""
        # The ids are sorted so that ranks give out the same slots whatever their hash seeds.
        for req_id in sorted(plan.preempted_req_ids or ()):
            self._free_slot(self.get(req_id))
        for req_id in sorted(plan.finished_req_ids):
            self._free_slot(self.pop(req_id, None))

        added = []
        for new in plan.scheduled_new_reqs:
            # A request is sent anew after a preemption, and when streamed input has made it grow.
            self._free_slot(earlier := self.get(new.req_id))
            params = new.sampling_params
            assert params is not None and new.prefill_token_ids is not None
            if (seed := params.seed) is None:
                seed = self._seeds.getrandbits(64) if earlier is None else earlier.seed
            request = self[new.req_id] = RequestState(
                new.req_id, params, seed, sampling_flags(params), new.prompt_len
            )
            request.lora_version = new.lora_request.lora_int_id if new.lora_request else None
            request.corpus_tags, request.images = plan.corpus_tags[new.req_id], new.mm_features
            request.block_ids = list(new.block_ids[0])
            request.num_computed_tokens = new.num_computed_tokens
            request.snapshot = plan.snapshots_to_restore.get(new.req_id, NULL_SNAPSHOT)
            added.append(self._assign_slot(request, new.prefill_token_ids))

        cached = plan.scheduled_cached_reqs
        for req_id, new_block_ids, num_computed_tokens in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            request = self[req_id]
            request.num_computed_tokens = num_computed_tokens
            if new_block_ids is not None:
                request.block_ids += new_block_ids[0]
        return added

    def _assign_slot(self, request: RequestState, token_ids: list[int]) -> RequestState:
        request.slot, request.prefill_token_ids = self.free_slots.pop(), list(token_ids)
        request.num_cached_tokens = request.num_computed_tokens
        request.first_position = self._first_position(request)
        # A request that has output sent its prompt's logprobs with its first token.
        has_output = len(token_ids) > request.num_prompt_tokens
        wanted = request.sampling_params.prompt_logprobs is not None and not has_output
        request.prompt_logprobs = [] if wanted else None
        return request

    def _first_position(self, request: RequestState) -> int:
        """Streamed input may go on from anywhere in the KV cache, but needs more than that."""
        config, cached = self._config, request.num_cached_tokens
        if config.model_config.is_hybrid and request.snapshot == NULL_SNAPSHOT:
            return 0  # Its recurrent state is in no KV block.
        # A drafter needs hidden states, which only the end of a block keeps.
        unit = config.cache_config.block_size if config.speculative_config else 1
        return cached // unit * unit

    def _free_slot(self, request: RequestState | None) -> None:
        if request is not None and request.slot != NULL_SLOT:
            self.free_slots.append(request.slot)
            request.slot, request.block_ids = NULL_SLOT, []
