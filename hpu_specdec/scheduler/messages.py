"""What the scheduler and the runner tell each other: vLLM's messages, with fields of ours."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from hpu_specdec.config.widths import DraftPlan
from hpu_specdec.online.recordings import FinishedRequest
from hpu_specdec.scheduler.history import CorpusTags


class StepTimes(NamedTuple):
    """The seconds of a timed step, by phase: `draft`, `verify`, `prefill` or `host`."""

    decode: dict[str, float]  # in its decode passes
    other: dict[str, float]  # in its prefills, and in catching up on earlier steps


class Timing(NamedTuple):
    """What the metrics need to know of a timed step, from the cost model."""

    num_steps: int  # that it stands for, since most steps may not be timed
    plain_share: float  # of the time of its decodes that they would take without speculation


@dataclass(kw_only=True)
class StepPlan(SchedulerOutput):
    drafts: DraftPlan
    timing: Timing | None  # if this step is timed
    # A grammar may need its drafts a step ahead, and a step is timed from the end of the last.
    next_drafts: DraftPlan
    is_next_timed: bool
    # These name a snapshot of the recurrent state: to start from, and to write after the step.
    snapshots_to_restore: dict[str, int]
    snapshots_to_save: dict[str, int]
    # These are the tags that each new request may read, and the cells to write before the step.
    corpus_tags: dict[str, CorpusTags]
    corpus_cells: np.ndarray | None  # [2, WRITE_SIZE]
    # The recorder needs these, since only the scheduler knows at which token a request stopped.
    finished_requests: dict[str, FinishedRequest]
    num_not_finite: int  # requests that have ended for that reason, which the worker counts


@dataclass(kw_only=True)
class GrammarMasks(GrammarOutput):
    drafts: list[list[int]]  # that each request's masks were made for


@dataclass
class StepResult(ModelRunnerOutput):
    times: StepTimes | None = None
    has_new_draft_weights: bool = False  # since the step before
    # These drafts were scheduled, but were pruned in favour of likelier ones.
    num_pruned_drafts: dict[str, int] = field(default_factory=dict)
    num_accepted: Counter[str] = field(default_factory=Counter)  # drafts, by their source
    # These requests' numbers are not finite from this position on. Their tokens stop before it.
    not_finite: dict[str, int] = field(default_factory=dict)
