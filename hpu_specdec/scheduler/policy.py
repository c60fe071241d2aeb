"""Choosing how many drafts a step has, and which proposers make them."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.request import Request

from hpu_specdec.config.settings import settings_of
from hpu_specdec.config.widths import Proposers, proposers_of, tree_nodes, verify_widths
from hpu_specdec.scheduler.adaptive import AdaptiveK, Choice, StepCosts
from hpu_specdec.scheduler.messages import StepPlan, StepResult


class DraftPolicy:
    """Unless k is adaptive, every proposer runs, and vLLM's choice of k stands."""

    def __init__(self, config: VllmConfig, costs: dict[Proposers, StepCosts]) -> None:
        self.proposers = proposers_of(config)  # of the next step
        self.adaptive_k = None
        if settings_of(config).adaptive:
            depths = [each.num_drafts for each in verify_widths(config) if tree_nodes(config)]
            self.adaptive_k = AdaptiveK(config.num_speculative_tokens, costs, depths)

    def choose_next(self, requests: Sequence[Request], max_drafts: int) -> int:
        """Given the requests of this step, set `proposers` for the next, and return its k."""
        if self.adaptive_k is None or not requests:
            return max_drafts
        context = sum(request.num_tokens for request in requests)
        num_drafts, self.proposers = self.adaptive_k.choose(len(requests), context, max_drafts)
        return num_drafts

    def observe(self, plan: StepPlan, result: StepResult, requests: Sequence[Request]) -> None:
        if self.adaptive_k is None:
            return
        scheduled = plan.scheduled_spec_decode_tokens
        for req_id in (request.request_id for request in requests if not request.is_finished()):
            tokens = result.sampled_token_ids[result.req_id_to_index[req_id]]
            if tokens and scheduled.get(req_id):
                choice = Choice(len(scheduled[req_id]), plan.proposers)
                self.adaptive_k.observe(choice, len(tokens) - 1, len(scheduled))
