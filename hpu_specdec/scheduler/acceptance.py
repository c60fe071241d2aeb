"""How many drafts a request should have accepted, judging by others of its kind."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from vllm.v1.request import Request

from hpu_specdec.config.widths import DraftPlan, Proposers, is_lookup

# For a match of so many tokens, this is the first belief about lookup's first and later drafts.
_LOOKUP_PRIORS = {0: (0.15, 0.5), 3: (0.45, 0.7), 6: (0.7, 0.85), 12: (0.9, 0.92)}
_DRAFTER_PRIOR = 0.7
# A first belief counts for so many drafts. It is hopeful, so that what is seldom tried gets tried.
_PRIOR_DRAFTS = 2
_SHARED_DRAFTS = 64  # What a proposer has shown under all plans counts for so many under each.
_DECAY = 0.998  # Each step multiplies the counts by this.
_MOST_DRAFTS = 400  # that the counts remember, so that a large batch follows its traffic too
_SEARCHED_BYTES = 2**17  # of the end of a text


class Kind(NamedTuple):
    """What tells most about a request's next drafts."""

    match: int = 0  # So many of its last tokens occur in a text that it may be copying.
    is_sampled: bool = False
    has_grammar: bool = False


class Kinds:
    """The host looks for matches itself, so it sees a copy begin although nothing is drafted."""

    def __init__(self, match_in_corpus: Callable[[Request], int]) -> None:
        self._match_in_corpus = match_in_corpus
        self._texts: dict[str, bytearray] = {}  # the longest unsearched first
        self._kinds: dict[str, Kind] = {}

    def of(self, requests: Sequence[Request]) -> dict[str, Kind]:
        running = {request.request_id: request for request in requests}
        texts = {key: bytearray() for key in running if key not in self._texts}
        self._texts = texts | {key: text for key, text in self._texts.items() if key in running}
        kinds = {key: self._kinds.get(key, Kind()) for key in running}
        # To spare the host's time, the requests take turns, and new ones come first.
        for key in list(self._texts)[: max(len(requests) // 8, len(texts), 1)]:
            request, text = running[key], self._texts.pop(key)
            text += array("i", request.all_token_ids[len(text) // 4 :])
            self._texts[key] = text
            match = max(_match(text), self._match_in_corpus(request))
            match = max(length for length in _LOOKUP_PRIORS if length <= match)
            kinds[key] = Kind(match, is_sampled(request), request.use_structured_output)
        self._kinds = kinds
        return kinds


def is_sampled(request: Request) -> bool:
    return request.sampling_params is not None and request.sampling_params.temperature > 0


def _match(text: bytearray) -> int:
    """The text has four bytes for each token."""
    found, start = 0, max(len(text) - _SEARCHED_BYTES, 0)
    for length in _LOOKUP_PRIORS:
        if length and text.rfind(text[-4 * length :], start, -4) < 0:
            break
        found = length
    return found


class _Source(NamedTuple):
    """Drafts that one proposer has made, under any plan."""

    is_lookup: bool
    kind: Kind
    position: int  # From the third on, drafts fare alike.


class _Drafts(NamedTuple):
    """Those of them that fare alike because their plans are alike."""

    source: _Source
    proposers: Proposers
    match: int
    is_beyond: bool  # the drafter's depth
    is_pruned: bool  # Under a budget, only the likelier drafts are verified.


class AcceptanceRates:
    """How often a draft is accepted where all those before it were."""

    def __init__(self) -> None:
        # These are the drafts that were tried and accepted, as of a step.
        self._counts: dict[_Source | _Drafts, tuple[float, float, int]] = {}

    def observe(self, plan: DraftPlan, kind: Kind, drafts: int, accepted: int, step: int) -> None:
        for position, own in enumerate(_classify(plan, kind)[: min(drafts, accepted + 1)]):
            for key in (own, own.source):
                tried, right = self._decayed(key, step)
                tried, right = tried + 1, right + (position < accepted)
                fading = min(_MOST_DRAFTS / tried, 1)
                self._counts[key] = tried * fading, right * fading, step

    def expected_lengths(
        self, plans: Sequence[DraftPlan], rooms: Sequence[int], kinds: Counter[Kind], step: int
    ) -> list[float]:
        """Each plan's acceptance length, if it verifies the likeliest drafts that it has room for.

        This is the geometric mean over the requests. By the plain mean, one that is copying a file
        would be worth slowing all the others for, although it will soon have ended anyway.
        """
        rate, counts, expected = cache(partial(self._rate, step)), list(kinds.values()), []
        for plan, room in zip(plans, rooms, strict=True):
            drafts = [
                (chance, index)
                for index, kind in enumerate(kinds)
                for chance in accumulate(map(rate, _classify(plan, kind)), mul)
            ]
            lengths = [1.0] * len(counts)
            for chance, index in sorted(drafts, reverse=True):
                lengths[index] += chance * min(room / counts[index], 1)
                room = max(room - counts[index], 0)
            expected.append(math.prod(map(pow, lengths, (n / sum(counts) for n in counts))))
        return expected

    def _rate(self, step: int, drafts: _Drafts) -> float:
        source = drafts.source
        rate = _LOOKUP_PRIORS[source.kind.match][source.position > 0]
        rate = rate if source.is_lookup else _DRAFTER_PRIOR
        for key, weight in ((source, _PRIOR_DRAFTS), (drafts, _SHARED_DRAFTS)):
            tried, right = self._decayed(key, step)
            rate = (right + weight * rate) / (tried + weight)
        return rate

    def _decayed(self, key: _Source | _Drafts, step: int) -> tuple[float, float]:
        tried, right, then = self._counts.get(key, (0, 0, step))
        factor = _DECAY ** (step - then)
        return tried * factor, right * factor


@cache
def _classify(plan: DraftPlan, kind: Kind) -> list[_Drafts]:
    """List a request's drafts. Where there is a match, lookup's replace the drafter's."""
    first, last = is_lookup(plan.proposers[0]), is_lookup(plan.proposers[-1])
    drafts = []
    for position in range(plan.num_drafts):
        is_beyond = position >= plan.depth
        is_looked_up = first or (last and (is_beyond or kind.match > 0))
        # Without a match, the first draft beyond the drafter's is as much of a guess as any first.
        position -= plan.depth * (is_beyond and not kind.match)
        # To the drafter, a short match means nothing.
        match = kind.match if is_looked_up or kind.match == max(_LOOKUP_PRIORS) else 0
        source = _Source(is_looked_up, kind._replace(match=match), min(position, 2))
        drafts.append(_Drafts(source, plan.proposers, kind.match, is_beyond, bool(plan.budget)))
    return drafts
