"""Our Prometheus metrics: what a worker counts, and the figures that follow from the counts."""

import math
from typing import Any

# This is a `Counter`. Its keys are a metric's name and then the values of its labels.
Samples = Any

# These are keys of `hpu_specdec_stats` too.
COUNTERS = {
    "tokens": "Tokens that the target has run on.",
    "padded_tokens": "The same, with the padding of their buckets.",
    "blocks": "KV blocks that the target's passes have needed.",
    "padded_blocks": "The same, with the padding of their buckets.",
    "captures_after_warmup": "Graphs captured since the server was ready.",
    "compilations_after_warmup": "Compilations on the device since the server was ready.",
    "requests_not_finite": "Requests that ended with an error, as their numbers were not finite.",
    "samples_written": "Requests that were captured into the spool.",
    "samples_dropped": "Requests that were not, for lack of room or time.",
    "swaps": "Times that the drafter took new weights.",
    "swaps_refused": "Checkpoints that it refused.",
}
GAUGES = {
    "graphs": "Captured graphs.",
    "low_acceptance": "1 while almost no draft is accepted.",
}
# These exist only under speculation. Each has its meaning, and then its labels.
PAYOFF_COUNTERS = {
    "seconds": ("Time while there were requests to serve.", "phase"),
    "plain_seconds": ("The time that plain decoding would have needed for the same tokens.",),
    "decode_seconds": ("Time in decode passes, with their drafting and the host.",),
    "plain_decode_seconds": ("The time of as many passes without drafts.",),
    "decodes": ("Steps of a request, by the drafts' depth and its query length.", "k", "nodes"),
    "decoded_tokens": ("Tokens that those steps gave.",),
    "drafts": ("Drafts that were verified.", "position"),
    "accepted_drafts": ("Drafts that were accepted.", "position"),
    "accepted_drafts_by_source": ("The same, by where they came from.", "source"),
}


def speed_up(since: Samples) -> float:
    """The estimated speed-up over plain decoding, prefill included."""
    seconds = sum(value for key, value in since.items() if key[0] == "seconds")
    return _ratio(since[("plain_seconds",)], seconds)


def break_even(since: Samples) -> float:
    """The acceptance length at which decoding is as fast as it is without drafts."""
    return _ratio(since[("decode_seconds",)], since[("plain_decode_seconds",)])


# These gauges exist only under speculation too.
ESTIMATES = {
    "estimated_speed_up": ("Against plain decoding, over the last 10 s of work.", speed_up),
    "break_even_acceptance_length": ("Below this, drafts cost more than they save.", break_even),
}


def _ratio(value: float, base: float) -> float:
    return value / base if value and base else math.nan
