"""Structured output. The scheduler owns the grammars, and sends a mask for each position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.config.limits import cdiv
from hpu_specdec.runner.batch import ScheduledRequest
from hpu_specdec.scheduler.messages import GrammarMasks


def with_grammar_bitmasks(
    requests: list[ScheduledRequest], output: GrammarMasks | None
) -> list[ScheduledRequest]:
    """Give each request that has a grammar its masks, and the drafts that they were made for."""
    if output is None:
        return requests
    req_ids, counts = output.structured_output_request_ids, output.num_acceptable_drafts
    assert counts is not None
    # Every request has k + 1 masks, however few drafts it has.
    bitmasks = output.grammar_bitmask.reshape(len(req_ids), -1, output.grammar_bitmask.shape[1])
    indices = {req_id: index for index, req_id in enumerate(req_ids)}

    def constrain(request: ScheduledRequest) -> ScheduledRequest:
        if (index := indices.get(request.state.req_id)) is None:
            return request
        if request.state.is_prefilling:
            return request._replace(grammar_bitmask=bitmasks[index, :1])
        # After a draft that the grammar refused or never saw, the masks would allow anything.
        drafts = output.drafts[index][: counts[index]]
        count = 1 + len(drafts)
        return request._replace(
            num_tokens=count, grammar_bitmask=bitmasks[index, :count], draft_token_ids=drafts
        )

    return list(map(constrain, requests))


def grammar_bitmask(
    requests: Sequence[ScheduledRequest], shape: Sequence[int], vocab_size: int
) -> Tensor:
    """For `input_ids` of this shape, return [T, ceil(V / 32)]."""
    words = cdiv(vocab_size, 32)
    bitmask = np.full((*shape, words), -1, np.int32)
    for index, request in enumerate(requests):
        if request.grammar_bitmask is not None:
            bitmask[index, : len(request.grammar_bitmask)] = request.grammar_bitmask[:, :words]
    return torch.from_numpy(bitmask.reshape(-1, words))
