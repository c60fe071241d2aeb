"""The options of `hpu-specdec tune-buckets`, and the limits of the engine that it tunes for."""

from dataclasses import dataclass
from pathlib import Path

from hpu_specdec.config.limits import GAUDI, MAX_DRAFTS, cdiv

FORMATS = ("hpu-specdec", "vllm-gaudi")
MAX_GRAPHS = 512
TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # how many of each make a second
# These settings come from an option or from a trace's header, and must lie in these ranges.
ENGINE_RANGES = {"block_size": (1, 2**16), "drafts": (0, MAX_DRAFTS)}


@dataclass(frozen=True)
class TuningPlan:
    source: Path
    output: Path
    report: Path | None = None
    format: str = FORMATS[0]
    max_graphs: int = 48
    max_model_len: int = 4096
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    block_size: int = GAUDI.block_size
    drafts: int = 3
    acceptance: float = 0.6
    time_unit: str | None = None
    load: float = 1.0
    step_ms: float = 13.0
    token_ms: float = 0.075
    hold_out: float = 0.0
    # Only a trace gives these.
    recorded_widths: tuple[int, ...] = ()
    pruned_widths: tuple[int, ...] = ()

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths of a decode's rows. Trees and adaptive k have others than k + 1."""
        return self.recorded_widths or (1 + self.drafts,)

    @property
    def for_vllm_gaudi(self) -> bool:
        return self.format == "vllm-gaudi"

    def decode_graphs(self, width: int) -> int:
        """A shape is one graph, but with drafts it is two, or three in vllm-gaudi."""
        return 1 if width == 1 else 3 if self.for_vllm_gaudi else 2

    @property
    def request_blocks(self) -> int:
        return cdiv(self.max_model_len, self.block_size)

    # These limit one pass. Our runner splits a larger batch, which vllm-gaudi cannot do.

    @property
    def max_prefill_tokens(self) -> int:
        most = min(self.max_num_batched_tokens, self.max_model_len)
        return most if self.for_vllm_gaudi else min(most, GAUDI.max_prefill_tokens)

    @property
    def max_prefill_batch(self) -> int:
        return 1 if self.for_vllm_gaudi else min(self.max_num_seqs, GAUDI.prefill_batch_sizes[-1])

    @property
    def max_decode_batch(self) -> int:
        most = min(self.max_num_seqs, self.max_num_batched_tokens)
        return most if self.for_vllm_gaudi else min(most, GAUDI.max_decode_batch)

    @property
    def max_decode_blocks(self) -> int:  # over all its requests
        most = self.max_decode_batch * self.request_blocks
        ours = max(self.request_blocks, GAUDI.max_decode_context // self.block_size)
        return most if self.for_vllm_gaudi else min(most, ours)
