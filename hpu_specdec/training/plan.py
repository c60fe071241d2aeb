"""What a training run was asked to do."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    target: str
    output: Path
    prompts: Path | None = None
    tokens: int = 500_000
    max_answer_tokens: int = 256
    temperature: float = 0.0
    epochs: int = 2
    learning_rate: float = 3e-3
    draft_vocab_size: int = 8192
    dtype: str = "float32"
    seed: int = 0

    @property
    def work(self) -> Path:
        """Everything that a restart needs. vLLM does not look into subfolders of a checkpoint."""
        return self.output / "work"
