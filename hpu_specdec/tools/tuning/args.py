"""The arguments of `hpu-specdec tune-buckets`, and the limits of the engine that it tunes for."""

from dataclasses import dataclass
from pathlib import Path

from hpu_specdec.config.limits import GAUDI, cdiv

FORMATS = ("hpu-specdec", "vllm-gaudi")
MAX_BLOCK_SIZE = 2**16
TIME_UNITS = {"days": 1 / 86_400, "s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # in a second


@dataclass(frozen=True)
class TuningArgs:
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
    recorded_widths: tuple[int, ...] = ()  # Only a trace gives these.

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

    @property
    def pass_limits(self) -> tuple[int, int, int, int]:
        """A prefill's most tokens and requests, and a decode's most requests and blocks."""
        tokens = min(self.max_num_batched_tokens, self.max_model_len)
        rows = min(self.max_num_seqs, self.max_num_batched_tokens)
        if self.for_vllm_gaudi:  # It cannot split a larger batch, as our runner does.
            return tokens, 1, rows, rows * self.request_blocks
        tokens, rows = min(tokens, GAUDI.max_prefill_tokens), min(rows, GAUDI.max_decode_batch)
        blocks = max(self.request_blocks, GAUDI.max_decode_context // self.block_size)
        chunks = min(self.max_num_seqs, GAUDI.prefill_batch_sizes[-1])
        return tokens, chunks, rows, min(rows * self.request_blocks, blocks)
