"""The device's record of how much of its `thinking_token_budget` each request has left."""

import torch
from torch import Tensor, nn
from vllm.config import ReasoningConfig

from hpu_specdec.devices import Device
from hpu_specdec.ops.layout import pick
from hpu_specdec.ops.sample.thinking import ANY_TOKEN, UNLIMITED, force_end, think, think_along_tree
from hpu_specdec.runner.states.requests import RequestState


class ThinkingBudgets(nn.Module):
    """It runs within the graphs of `LogitsProcessors`, and uses the same slots."""

    states: Tensor  # [slots, 2 + L]
    # These are as in `ops/sample/thinking.py`.
    markers: Tensor
    ending: Tensor
    prefixes: Tensor

    def __init__(self, config: ReasoningConfig, slots: int, device: Device) -> None:
        super().__init__()
        self._start = config.reasoning_start_token_ids or []
        self._end = config.natural_reasoning_end_token_ids or []
        ending = config.reasoning_end_token_ids or []
        self._length = max(map(len, (self._start, self._end, ending)))
        tables = {
            "states": [[UNLIMITED, UNLIMITED, *self._latest([])]] * slots,
            "markers": [self._latest(self._start), self._latest(self._end)],
            "ending": ending,
            "prefixes": [self._latest(ending[:said]) for said in range(len(ending))],
        }
        for name, values in tables.items():
            self.register_buffer(name, device.upload(torch.tensor(values, dtype=torch.int32)))

    def to_tensors(self, request: RequestState) -> Tensor:  # [1, 2 + L]
        """A request's state, on the host. Reasoning in its prompt counts against the budget."""
        text, budget = request.prefill_token_ids, request.sampling_params.thinking_token_budget
        budget, left = UNLIMITED if budget is None else min(budget, UNLIMITED), UNLIMITED
        for end in range(len(text), 0, -1) if budget < UNLIMITED else ():
            if text[max(end - len(self._end), 0) : end] == self._end:
                break
            if text[max(end - len(self._start), 0) : end] == self._start:
                left = budget - (len(text) - end)
                break
        return torch.tensor([[budget, left, *self._latest(text)]], dtype=torch.int32)

    def _latest(self, tokens: list[int]) -> list[int]:
        return [ANY_TOKEN] * (self._length - len(tokens)) + tokens[-self._length :]

    # What follows runs inside graphs.

    def process(
        self,
        logits: Tensor,  # [B, W, V]
        slots: Tensor,  # [B]
        input_ids: Tensor,  # [B, W]
        parents: Tensor,  # [B, W]
        max_depth: int,
    ) -> tuple[Tensor, Tensor]:  # [B, W, V], and the requests' states for `update`
        states = self.states.index_select(0, slots)
        at_nodes = think_along_tree(states, input_ids, parents, max_depth, self.markers)
        return force_end(logits, at_nodes, self.ending, self.prefixes), states

    def update(
        self,
        slots: Tensor,  # [B]
        sampled: Tensor,  # [B, K or fewer]
        num_committed: Tensor,  # [B]
        states: Tensor,  # [B, 2 + L]
    ) -> None:
        after_each = []
        for tokens in sampled.split(1, dim=1):
            states = think(states, tokens, self.markers)
            after_each.append(states.unsqueeze(1))
        self.states.index_copy_(0, slots.long(), pick(torch.cat(after_each, 1), num_committed))
