"""Compiling each grammar with a back end that supports it, and refusing those that cannot run.

The fault: under the back end `auto`, vLLM chooses one for each request as it validates it, but its
engine keeps the first request's, and refuses any that needs another. So one unusual schema shuts
out the requests that follow it.
"""

import re
from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams, _is_non_tekken_mistral
from vllm.tokenizers import TokenizerLike
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceBackend, validate_guidance_grammar
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
    StructuredOutputOptions,
)
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, validate_xgrammar_grammar
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from hpu_specdec.compat.server.refusals import RequestRefused
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.validation import BROKEN_GRAMMAR_BACKEND

_STRING_OR_CHARACTER_CLASS = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')
_FIRST_NAME_OF_ALTERNATIVE = re.compile(r"(?:^|\|)[ (]*([\w.-]*)")


@dataclass
class AutoBackend(StructuredOutputBackend):
    """xgrammar for what vLLM says that it supports, and guidance for the rest."""

    @cached_property
    def _xgrammar(self) -> XgrammarBackend:
        return XgrammarBackend(self.vllm_config, self.tokenizer, self.vocab_size)

    @cached_property
    def _guidance(self) -> GuidanceBackend:
        return GuidanceBackend(self.vllm_config, self.tokenizer, self.vocab_size)

    def compile_grammar(
        self,
        request_type: StructuredOutputOptions,
        grammar_spec: str,
        stop_token_ids: set[int] | None = None,
    ) -> StructuredOutputGrammar:
        # vLLM's validation gives these to guidance without asking xgrammar.
        is_mistrals = (
            getattr(self.tokenizer, "is_tekken", False)
            and request_type == StructuredOutputOptions.GRAMMAR
            and grammar_is_likely_lark(grammar_spec)
        )
        if not is_mistrals and _xgrammar_supports(request_type, grammar_spec):
            return self._xgrammar.compile_grammar(request_type, grammar_spec, stop_token_ids)
        # It keeps the grammar in an attribute as it compiles, and several threads compile at once.
        return copy(self._guidance).compile_grammar(request_type, grammar_spec, stop_token_ids)

    def allocate_token_bitmask(self, max_num_seqs: int) -> torch.Tensor:  # [rows, ceil(V / 32)]
        return torch.full((max_num_seqs, cdiv(self.vocab_size, 32)), -1, dtype=torch.int32)

    def destroy(self) -> None:
        vars(self).pop("_xgrammar", None)


def choose_backend_per_request(manager: StructuredOutputManager) -> None:
    """The manager makes a back end of its own only if it has none."""
    config = manager.vllm_config
    model = config.model_config
    if config.structured_outputs_config.backend == "auto" and not model.skip_tokenizer_init:
        # Both write to one table of masks, and guidance's are never narrower than the tokenizer.
        vocab_size = max(model.get_vocab_size(), len(manager.tokenizer))
        manager.backend = AutoBackend(config, manager.tokenizer, vocab_size)


def _xgrammar_supports(request_type: StructuredOutputOptions, grammar_spec: str) -> bool:
    """Repeat the choice that validation made, since a back end is not told of it."""
    if request_type == StructuredOutputOptions.CHOICE:
        return False  # Validation has rewritten as grammars the choices that xgrammar can parse.
    if request_type == StructuredOutputOptions.JSON_OBJECT:
        return True
    fields: dict[str, Any] = {request_type.name.lower(): grammar_spec}
    constraint = StructuredOutputsParams(**fields)
    try:
        validate_xgrammar_grammar(SamplingParams(structured_outputs=constraint))
    except VLLMValidationError:
        return False
    return True


def check_grammar(params: SamplingParams, tokenizer: TokenizerLike | None) -> None:
    """Refuse what passes vLLM's validation and then fails in the engine, with HTTP 500."""
    if (constraint := params.structured_outputs) is None:
        return
    if "\0" in get_structured_output_key(constraint)[1]:
        raise _refusal("a regex, choice or grammar that holds a NUL character")
    backend = constraint._backend
    if backend == BROKEN_GRAMMAR_BACKEND:
        raise _refusal(f"the back end {backend}, which fails in this vLLM; use auto")
    if backend == "outlines" and constraint._backend_was_auto:  # These go to guidance.
        if tokenizer is not None and _is_non_tekken_mistral(tokenizer):
            raise _refusal("a grammar that xgrammar does not support, with this Mistral tokenizer")
        validate_guidance_grammar(params)
    if constraint.grammar and backend == "xgrammar":
        for rule in _rules_without_a_start(constraint.grammar):
            raise _refusal(f"a grammar whose rule {rule} recurses for ever before any text")


def _refusal(what: str) -> RequestRefused:
    return RequestRefused(f"hpu-specdec cannot serve {what}.", parameter="structured_outputs")


def _rules_without_a_start(grammar: str) -> list[str]:
    """Rules such as `root ::= root`, at which the mask allows no token at all."""
    import xgrammar  # It takes a second to import.

    # xgrammar prints a rule on each line, as alternatives that are flat sequences.
    is_lark = grammar_is_likely_lark(grammar)
    parsed = (xgrammar.Grammar.from_lark if is_lark else xgrammar.Grammar.from_ebnf)(grammar)
    printed = _STRING_OR_CHARACTER_CLASS.sub('""', str(parsed))
    bodies = dict(line.split(" ::= ", 1) for line in printed.split("\n") if " ::= " in line)
    rules_starting_with = defaultdict(list)  # The empty name stands for text.
    for rule, body in bodies.items():
        for first in _FIRST_NAME_OF_ALTERNATIVE.findall(body):
            rules_starting_with[first if first in bodies else ""].append(rule)
    can_start = [""]
    for name in can_start:
        can_start += rules_starting_with.pop(name, ())
    return sorted(bodies.keys() - can_start)
