"""The rule for every checkpoint: a tensor or a key is used, known to be harmless, or refused.

Targets, heads, MTP layers, adapters and quantisation configs all end in `refuse_unused`.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

# Older code saved RoPE's tables, which follow from the config.
ROTARY_TABLES = r"(.*\.)?rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)"


def is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def refuse_unused(names: Iterable[str], harmless: Iterable[str], complaint: str) -> None:
    """Put the first name that fits no regular expression of `harmless` into `complaint`."""
    patterns = list(harmless)
    for name in names:
        if not is_among(name, patterns):
            raise ValueError(complaint.format(name=name[:200]))


def key_paths(config: Mapping[str, Any], sections: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield a config's keys with their values. Those within `sections` come as `section.key`."""
    for key, value in config.items():
        if key in sections and isinstance(value, Mapping):
            yield from ((f"{key}.{path}", inner) for path, inner in key_paths(value, sections))
        else:
            yield key, value


def in_any_section(keys: Iterable[str]) -> list[str]:
    """Make patterns for the paths from `key_paths` that end in these."""
    return [rf"(.*\.)?(?:{key})" for key in keys]


def rename(tensors: Mapping[str, Tensor], renames: Mapping[str, str]) -> dict[str, Tensor]:
    """Apply each regular expression in turn. No tensor may take the place of another."""
    sources: dict[str, str] = {}
    for stored in tensors:
        name = stored
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if sources.setdefault(name, stored) != stored:
            raise ValueError(f"The tensors {sources[name]} and {stored} are for the same weight.")
    return {name: tensors[stored] for name, stored in sources.items()}
