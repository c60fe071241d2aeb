"""Structured output. The scheduler owns the grammars, and sends a mask for each position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpu_specdec.config.limits import cdiv
from hpu_specdec.runner.batches import Batch, Row
from hpu_specdec.runner.slot_tables import PLACEHOLDER_TOKEN_ID
from hpu_specdec.scheduler.messages import HPUGrammarOutput


def with_grammar_bitmasks(rows: list[Row], output: HPUGrammarOutput | None) -> list[Row]:
    """Give each row that has a grammar its masks, and the drafts that they were made for."""
    if output is None:
        return rows
    req_ids, counts = output.structured_output_request_ids, output.num_acceptable_drafts
    assert counts is not None
    # Every request has k + 1 masks, however few drafts it has.
    bitmasks = output.grammar_bitmask.reshape(len(req_ids), -1, output.grammar_bitmask.shape[1])
    indices = {req_id: index for index, req_id in enumerate(req_ids)}

    def constrain(row: Row) -> Row:
        if (index := indices.get(row.request.req_id)) is None:
            return row
        if row.request.is_prefilling:
            return row._replace(grammar_bitmask=bitmasks[index, :1])
        # After a draft that the grammar refused or never saw, the masks would allow anything.
        drafts = output.drafts[index][: counts[index]]
        count = 1 + len(drafts)
        return row._replace(
            num_tokens=count, grammar_bitmask=bitmasks[index, :count], draft_token_ids=drafts
        )

    return list(map(constrain, rows))


def grammar_bitmask(rows: Sequence[Row], shape: Sequence[int], vocab_size: int) -> Tensor:
    """For `input_ids` of this shape, return [T, ceil(V / 32)]."""
    words = cdiv(vocab_size, 32)
    bitmask = np.full((*shape, words), -1, np.int32)
    for index, row in enumerate(rows):
        if row.grammar_bitmask is not None:
            bitmask[index, : len(row.grammar_bitmask)] = row.grammar_bitmask[:, :words]
    return torch.from_numpy(bitmask.reshape(-1, words))


def grammar_draft_token_ids(batch: Batch) -> Tensor:  # [B, W]
    """The drafts that the grammars allowed, with placeholders everywhere else."""
    token_ids = np.full(batch.shape[:2], PLACEHOLDER_TOKEN_ID, np.int32)
    for index, row in enumerate(batch.rows):
        token_ids[index, 1 : 1 + len(row.draft_token_ids)] = row.draft_token_ids
    return torch.from_numpy(token_ids)
