"""One pass of the target: what the host knows of it, and what the device makes of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hpu_specdec.buckets.shapes import Shape
from hpu_specdec.models.decoder import ModelOutput
from hpu_specdec.ops.calibration import Claims
from hpu_specdec.ops.input_batch import BlockList, InputBatch
from hpu_specdec.ops.layout import TokenLayout
from hpu_specdec.ops.pruning import Pruning
from hpu_specdec.ops.trees import Tree
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.states.requests import RequestState


class ScheduledRequest(NamedTuple):
    """The tokens that one request has in a pass.

    A tree of depth 3 with 8 nodes has a `num_tokens` of 4, and a `query_len` of 8.
    """

    state: RequestState
    start: int  # the first token's position: exact in a prefill, an upper bound in a decode
    num_tokens: int  # as the scheduler counts them: in a decode, 1 more than the drafts' depth
    num_nodes: int | None = None  # if its drafts may be a tree, with the last token
    # Under a grammar, these are a mask for each position and the drafts that the masks assume.
    grammar_bitmask: np.ndarray | None = None
    draft_token_ids: Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    @property
    def query_len(self) -> int:
        """The tokens that it has in the pass, each of which takes a place in the KV cache."""
        return self.num_nodes or self.num_tokens

    @property
    def samples_token(self) -> bool:
        """Every request samples a token, except one whose chunk stops short of its prompt's end."""
        return self.end >= len(self.state.prefill_token_ids)


@dataclass(frozen=True)
class Batch:
    """The requests of a pass, padded to its bucket. This is on the host, but for `upload`."""

    shape: Shape
    requests: Sequence[ScheduledRequest]  # without the padding
    num_reqs: int  # B, with the padding
    query_start_loc: Sequence[int]  # where each request starts among the tokens of the pass
    num_blocks: int  # without the padding
    upload: Tensor  # [8, B + N] an `InputBatch` and its `BlockList`
    flags: SamplingFlags  # of all the requests together
    num_kept_tokens: int | None  # T, if drafts are pruned
    is_ordered: bool = False  # whether the upload lists its blocks in the cache's order too

    @property
    def is_prefill(self) -> bool:
        return self.requests[0].state.is_prefilling

    @property
    def padded_tokens(self) -> int:
        """The tokens that the target runs on."""
        return self.num_kept_tokens or self.shape.batch_size * self.shape.query_len


class ModelInput(NamedTuple):
    """What the target reads. The device makes it of a batch's upload and its own slot tables."""

    input_ids: Tensor  # [B, W], or [1, T] in a prefill
    layout: TokenLayout
    blocks: BlockList | None  # None if the pass is the start of one prompt
    input_batch: InputBatch
    previous_hidden_states: Tensor | None = None  # [B, F] under speculation, as the pass began
    tree: Tree | None = None  # if it has drafts
    pruning: Pruning | None = None  # if only the likeliest of them are verified
    claims: Claims | None = None  # by which those were chosen
    marked_ids: Tensor | None = None  # [B, W] `input_ids` with their sources, if it has drafts
    mrope_positions: Tensor | None = None  # [T] under M-RoPE, in place of those of `layout`


class QueuedPass(NamedTuple):
    """A pass that has been queued on the device. The next pass may overwrite its tensors."""

    batch: Batch
    inputs: ModelInput
    output: ModelOutput
    sampled: Tensor  # [B, K or fewer] after each committed token, and [B, 1] in a prefill
    # These are the inputs that stay in a request's text. In a decode they are its last token and
    # its accepted drafts, and in a prefill the whole chunk.
    num_committed: Tensor  # [B]
