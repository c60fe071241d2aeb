"""What the scheduler and the runner tell each other: vLLM's messages, with fields of ours."""

from dataclasses import dataclass, field

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from hpu_specdec.config.widths import Proposers
from hpu_specdec.online.recordings import FinishedRequest


@dataclass(kw_only=True)
class StepPlan(SchedulerOutput):
    proposers: Proposers  # those that make the drafts which this step has room for
    # These name a snapshot of the recurrent state: to start from, and to write after the step.
    snapshots_to_restore: dict[str, int]
    snapshots_to_save: dict[str, int]
    # The recorder needs these, since only the scheduler knows at which token a request stopped.
    finished_requests: dict[str, FinishedRequest]
    num_not_finite: int  # requests that have ended for that reason, which the worker counts


@dataclass(kw_only=True)
class GrammarMasks(GrammarOutput):
    drafts: list[list[int]]  # that each request's masks were made for


@dataclass
class StepResult(ModelRunnerOutput):
    has_new_draft_weights: bool = False  # since the step before
    # These drafts were scheduled, but were pruned in favour of likelier ones.
    num_pruned_drafts: dict[str, int] = field(default_factory=dict)
    # These requests' numbers are not finite from this position on. Their tokens stop before it.
    not_finite: dict[str, int] = field(default_factory=dict)
