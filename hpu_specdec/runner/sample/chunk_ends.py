"""Making the last token of each chunk of a prefill into what the sampler gets of a decode."""

import torch
from torch import Tensor

from hpu_specdec.ops.finite import is_finite, mark_failures
from hpu_specdec.ops.input_batch import AFTER_ALL_QUERIES, InputBatch
from hpu_specdec.ops.layout import TokenLayout, arange, offsets_in_query, pick_flattened
from hpu_specdec.runner.sample.slices import SamplerInput


def chunk_ends(
    input_batch: InputBatch,
    hidden_states: Tensor,  # [T, H]
    layout: TokenLayout,
) -> tuple[SamplerInput, Tensor, Tensor]:
    """Return those tokens, the marks of any failures [B, 1], and the lengths of the chunks [B].

    A chunk ends at its first token that is not finite, since no later one would show the failure.
    """
    lengths, are_finite = input_batch.query_lens.clone(), is_finite(hidden_states)
    is_own = layout.req_indices == arange(input_batch.num_reqs, lengths).unsqueeze(1)
    stops = torch.where(are_finite, AFTER_ALL_QUERIES, offsets_in_query(layout, input_batch) + 1)
    counts = torch.minimum(torch.where(is_own, stops, AFTER_ALL_QUERIES).amin(1), lengths)
    # A chunk that stops short of its prompt's end gets the null slot, so that its penalties do not
    # count the token that is thrown away.
    ends = input_batch.replace(slots=input_batch.sampled_slots, query_lens=lengths.clamp_max(1))
    blank_ids = lengths.new_zeros(input_batch.num_reqs, 1)  # There are no drafts to compare.
    hidden_states, are_finite, positions = (
        pick_flattened(each, input_batch, counts)
        for each in (hidden_states, are_finite, layout.positions)
    )
    marks = mark_failures(lengths * 0, are_finite, positions).unsqueeze(1)
    return SamplerInput(hidden_states, blank_ids, positions, ends), marks, lengths
