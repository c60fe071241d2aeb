"""What a step can draft: the query lengths that get graphs, and the proposers that fill them."""

import math
from typing import TYPE_CHECKING, NamedTuple

from hpu_specdec.config.limits import MAX_DRAFTS, cdiv
from hpu_specdec.config.settings import settings_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_WIDTHS = 4  # Each multiplies the target's decode graphs.
LOOKUP = "ngram"
SHORT_CHAIN = 3

Proposers = tuple[str, ...]  # by vLLM's names for their methods, in the order in which they run


class VerifyWidth(NamedTuple):
    num_drafts: int  # that the scheduler counts, which is the depth of a tree
    num_nodes: int  # W, with the last token
    beam_width: int  # A, which is 1 for a chain


class DraftPlan(NamedTuple):
    """How a step speculates."""

    num_drafts: int = 0  # k
    proposers: Proposers = ()  # that make the drafts, if there are any
    depth: int = MAX_DRAFTS  # The drafter stops here, and only lookup goes further.
    # A pass verifies so many tokens for each request of its bucket, and they share them. Without
    # a budget, it verifies every draft.
    budget: int | None = None


def verify_widths(config: "VllmConfig") -> list[VerifyWidth]:
    """In order. Any other number of drafts is padded to the next that is listed."""
    max_drafts, max_nodes = config.num_speculative_tokens, tree_nodes(config)

    def width(num_drafts: int) -> VerifyWidth:
        if max_nodes is None or num_drafts == 0:
            return VerifyWidth(num_drafts, 1 + num_drafts, 1)
        # Fewer drafts are asked for under load, so a tree shrinks faster than its depth.
        num_nodes = max(round(max_nodes ** (num_drafts / max_drafts)), 1 + num_drafts)
        # The best nodes crowd the first depths, at up to 2.5 times their even share.
        beam_width = max(cdiv(5 * (num_nodes - 1), 2 * num_drafts), 3)
        return VerifyWidth(num_drafts, num_nodes, min(beam_width, num_nodes - 1))

    return [width(num_drafts) for num_drafts in _draft_counts(config)]


def prunes_drafts(config: "VllmConfig") -> bool:
    """Whether a pass can have a budget. A recurrent layer needs queries of one length."""
    return settings_of(config).adaptive and not config.model_config.is_hybrid


def proposers_of(config: "VllmConfig") -> Proposers:
    """The method of the speculative config comes first, and then any that adds to its drafts."""
    if config.speculative_config is None:
        return ()
    method, settings = str(config.speculative_config.method), settings_of(config)
    adds_lookup = (settings.lookup or settings.history != "off") and not is_lookup(method)
    return (method, LOOKUP) if adds_lookup else (method,)


def is_lookup(method: str | None) -> bool:
    """Lookup drafts from history and from predictions too."""
    return method in (LOOKUP, "ngram_gpu")


def has_lookup(config: "VllmConfig") -> bool:
    return any(map(is_lookup, proposers_of(config)))


def proposer_choices(config: "VllmConfig") -> list[Proposers]:
    """All of them, and then any that adaptive k may run alone. A tree's graphs need them all."""
    every = proposers_of(config)
    may_choose = settings_of(config).adaptive and len(every) > 1 and tree_nodes(config) is None
    return [every, *((name,) for name in every if may_choose)]


def tree_nodes(config: "VllmConfig") -> int | None:
    """A recurrent layer takes its tokens one after another, so such a target gets chains."""
    return None if config.model_config.is_hybrid else settings_of(config).tree_nodes


def _draft_counts(config: "VllmConfig") -> list[int]:
    most = config.num_speculative_tokens
    if config.speculative_config is None:
        return [0]
    # There is always a plain step, since the speed-up is measured against it.
    if settings_of(config).adaptive:
        if tree_nodes(config):
            # A tree cannot be padded to another width, so it has none for only small batches.
            between = [most // 3]
        elif most > 4 * SHORT_CHAIN:  # Only a copy gains from more than a few drafts.
            between = [SHORT_CHAIN, round(math.sqrt(SHORT_CHAIN * most))]
        else:
            between = [most // 4, most // 2]
        return sorted({0, *(max(count, 1) for count in between), most})
    table = config.speculative_config.num_speculative_tokens_per_batch_size or ()
    counts = sorted({0, most, *(min(count, most) for _, _, count in table)})
    # Padding costs most where few drafts are asked for, which is at high load.
    return [*counts[:-1][: MAX_WIDTHS - 1], most]
