"""The options of `hpu-specdec bench`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpu_specdec.config.limits import MAX_DRAFTS, MAX_TREE_NODES

PEERS = ("transformers", "transformers-lookup")  # These run on `transformers`, and not on vLLM.
MAX_CONCURRENCY = 1024
_METHODS = ("eagle", "eagle3", "dflash", "dspark", "mtp", "draft_model", "ngram")
_SET_BY_BENCH = {"model", "speculative_config", "spec_method", "spec_model", "spec_tokens"}
_SPECULATIVE = re.compile(
    rf"(?P<method>{'|'.join(_METHODS)}):(?P<k>[1-9]\d?)"
    r"(?P<extras>(\+lookup|\+adaptive|\+fp8|\+tree(?P<nodes>\d{1,3}))*)(@(?P<head>.+))?"
)


@dataclass(frozen=True)
class Configuration:
    """`plain`, a peer, or `METHOD:K` with any extras such as `+lookup`, and last any `@HEAD`."""

    name: str
    method: str | None = None
    drafts: int = 0
    settings: dict[str, bool | int] = field(default_factory=dict)
    head: str | None = None  # in place of the plan's
    in_fp8: bool = False  # whether the drafter is quantised as it loads

    @property
    def needs_head(self) -> bool:
        return self.method not in (None, "ngram", "mtp") and self.head is None

    @classmethod
    def parse(cls, name: str) -> "Configuration":
        if name in ("plain", *PEERS):
            return cls(name)
        if (parts := _SPECULATIVE.fullmatch(name)) is None or int(parts["k"]) > MAX_DRAFTS:
            raise ValueError(
                f"{name!r} is not a configuration. Give plain, {', '.join(PEERS)}, or one of "
                f"{', '.join(_METHODS)} with :K from 1 to {MAX_DRAFTS}, then +lookup, +adaptive, "
                "+fp8 or +treeN if you like, and last any @HEAD."
            )
        extras = parts["extras"].split("+")
        settings: dict[str, bool | int] = {
            key: True for key in ("lookup", "adaptive") if key in extras
        }
        if parts["nodes"]:
            settings["tree_nodes"] = int(parts["nodes"])
            if not 2 <= settings["tree_nodes"] <= MAX_TREE_NODES:
                raise ValueError(f"{name!r} needs a tree of 2 to {MAX_TREE_NODES} nodes.")
        if parts["head"] and parts["method"] in ("ngram", "mtp"):
            raise ValueError(f"{name!r} names a head, which {parts['method']} does not take.")
        if "fp8" in extras and parts["method"] == "ngram":
            raise ValueError(f"{name!r} asks for FP8, but ngram has no weights.")
        return cls(name, parts["method"], int(parts["k"]), settings, parts["head"], "fp8" in extras)


@dataclass(frozen=True)
class BenchPlan:
    target: str
    head: str | None
    configurations: list[Configuration]
    prompts: str  # a file, or the name of a built-in set
    concurrency: list[int]
    output: Path
    every: int = 1
    peer_every: int = 1
    rounds: int | None = None
    max_tokens: int = 128
    temperature: float = 0.0
    draft_sample_method: str = "greedy"
    dtype: str = "auto"
    one_at_a_time: bool = False
    engine: dict[str, Any] = field(default_factory=dict)  # further arguments of vLLM's `LLM`

    def __post_init__(self) -> None:
        for name in self.engine.keys() & _SET_BY_BENCH:
            raise ValueError(f"The engine argument {name} is set by bench itself.")
        if self.engine.get("data_parallel_size", 1) > 1:
            raise ValueError("bench runs one replica. For several, use vllm bench serve.")

    @property
    def max_model_len(self) -> int:
        """The user's own, or 0 if there is none. vLLM has -1 for auto."""
        return max(self.engine.get("max_model_len", 0), 0)

    @property
    def takes_turns(self) -> bool:
        """Ranks are processes, and a card belongs to one process, so their engines cannot share."""
        return not self.one_at_a_time and self.engine.get("tensor_parallel_size", 1) == 1
