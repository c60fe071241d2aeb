"""What the scheduler and the runner tell each other beyond vLLM's own fields."""

from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from hpu_specdec.online.recordings import FinishedRequest
from hpu_specdec.scheduler.adaptive import StepCosts


@dataclass
class HPUSchedulerOutput(SchedulerOutput):
    # The recorder needs these, since only the scheduler knows at which token a request stopped.
    finished_requests: dict[str, FinishedRequest] = field(default_factory=dict)
    # These name a snapshot of the recurrent state: to start from, and to write after the step.
    snapshots_to_restore: dict[str, int] = field(default_factory=dict)
    snapshots_to_save: dict[str, int] = field(default_factory=dict)
    skips_head: bool = False  # whether lookup drafts alone in this step
    num_not_finite: int = 0  # requests that have ended for that reason, which the worker counts


def extended(output: SchedulerOutput, **fields: Any) -> SchedulerOutput:
    """Most steps have nothing of ours to tell, and keep vLLM's class."""
    return HPUSchedulerOutput(**vars(output) | fields) if any(fields.values()) else output


@dataclass
class HPUGrammarOutput(GrammarOutput):
    drafts: list[list[int]] = field(default_factory=list)  # that each request's masks were made for


@dataclass
class HPUModelRunnerOutput(ModelRunnerOutput):
    costs: StepCosts | None = None  # the worker's timings, which come with its first step
    swapped: bool = False  # whether the drafter has new weights since the step before
    # These drafts were scheduled, but lost their place in a packed pass to likelier ones.
    num_dropped_drafts: dict[str, int] = field(default_factory=dict)
    # These requests' numbers are not finite from this position on. Their tokens stop before it.
    not_finite: dict[str, int] = field(default_factory=dict)
