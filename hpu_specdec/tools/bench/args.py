"""The arguments of `hpu-specdec bench`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.limits import MAX_DRAFTS, MAX_TREE_NODES

PEERS = ("transformers", "transformers-lookup")  # These run on `transformers`, and not on vLLM.
MAX_CONCURRENCY = 1024
_METHODS = ("eagle", "eagle3", "dflash", "dspark", "mtp", "draft_model", "ngram")
_SET_BY_BENCH = {"model", "speculative_config", "spec_method", "spec_model", "spec_tokens"}
_SPECULATIVE = re.compile(
    rf"(?P<method>{'|'.join(_METHODS)}):(?P<k>[1-9]\d?)"
    r"(?P<extras>(\+lookup|\+adaptive|\+history|\+fp8|\+tree(?P<nodes>\d{1,3}))*)(@(?P<head>.+))?"
)


@dataclass
class BenchArgs:
    target: str
    head: str | None
    configurations: list[str]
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
    replay: str | None = None  # a file or a built-in set, which takes the place of the prompts
    engine: dict[str, Any] = field(default_factory=dict)  # further arguments of vLLM's `LLM`

    def __post_init__(self) -> None:
        for name in self.engine.keys() & _SET_BY_BENCH:
            raise ValueError(f"The engine argument {name} is set by bench itself.")
        if self.engine.get("data_parallel_size", 1) > 1:
            raise ValueError("bench runs one replica. For several, use vllm bench serve.")
        self.head = self.head or (DEMO_HEAD if self.target == DEMO_TARGET else None)
        usual = ["ngram:3", "eagle3:3", "eagle3:3+lookup+adaptive"] if self.head else ["ngram:3"]
        if self.replay is not None:
            usual = ["ngram:32+adaptive", "ngram:32+adaptive+history"]
            if self.prompts != "chat":
                raise ValueError("Give --prompts or --replay, but not both.")
            if not set(self.configurations or ()).isdisjoint(PEERS):
                raise ValueError("transformers cannot --replay, since it takes no schemas.")
        self.configurations = list(dict.fromkeys(["plain", *(self.configurations or usual)]))
        self.concurrency = sorted({*self.concurrency})
        for name in self.configurations:  # A mistake should show before any engine starts.
            self.speculation(name)

    def speculation(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Turn a configuration's name into vLLM's speculative config, and our own settings."""
        if name in ("plain", *PEERS):
            return {}, {}
        if (parts := _SPECULATIVE.fullmatch(name)) is None or int(parts["k"]) > MAX_DRAFTS:
            raise ValueError(
                f"{name!r} is not a configuration. Give plain, {', '.join(PEERS)}, or one of "
                f"{', '.join(_METHODS)} with :K from 1 to {MAX_DRAFTS}, then +lookup, +adaptive, "
                "+history, +fp8 or +treeN if you like, and last any @HEAD."
            )
        method, extras = parts["method"], parts["extras"].split("+")
        settings: dict[str, Any] = {key: True for key in ("lookup", "adaptive") if key in extras}
        if "history" in extras:
            settings["history"] = "all"
        if parts["nodes"]:
            settings["tree_nodes"] = int(parts["nodes"])
            if not 2 <= settings["tree_nodes"] <= MAX_TREE_NODES:
                raise ValueError(f"{name!r} needs a tree of 2 to {MAX_TREE_NODES} nodes.")
        config: dict[str, Any] = {"method": method, "num_speculative_tokens": int(parts["k"])}
        if method not in ("ngram", "mtp"):
            config["model"] = parts["head"] or self.head
            if config["model"] is None:
                raise ValueError(f"{name} needs --head.")
        elif parts["head"]:
            raise ValueError(f"{name!r} names a head, which {method} does not take.")
        if method == "ngram":
            if "fp8" in extras:
                raise ValueError(f"{name!r} asks for FP8, but ngram has no weights.")
            config["method"] = "ngram_gpu"
        else:
            config["draft_sample_method"] = self.draft_sample_method
            config["quantization"] = "fp8" if "fp8" in extras else None
        return config, settings
