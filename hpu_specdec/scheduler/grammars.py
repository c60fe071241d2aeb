"""Drafting what a grammar forces, such as a schema's keys and punctuation or a tool's name.

Only the scheduler has the grammars, so these drafts are added on the host, to those that the
runner has shown it. They are found from the masks, which every back end gives.
"""

from functools import lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# A mask that allows more forces nothing. Most of these are the ways to write white space.
_MOST_ALLOWED = 4096


class ForcedDrafts:
    def __init__(self, manager: StructuredOutputManager) -> None:
        self._manager = manager
        self._bitmask: Any = None  # [1, ceil(V / 32)]
        self._text_of = lru_cache(2**16)(lambda token: manager.tokenizer.decode([token]))
        self._choose = lru_cache(256)(self._forced_token)

    def extend(self, request: Request, drafts: list[int]) -> list[int]:
        """Keep the drafts that the grammar allows, and fill the rest's places if it forces any."""
        manager: Any = self._manager
        structured: Any = request.structured_output_request
        assert request.sampling_params is not None
        kept, stops = (
            manager.validate_tokens(request, drafts),
            request.sampling_params.all_stop_token_ids,
        )
        is_reasoning = structured.reasoning_ended is False and not manager.enable_in_reasoning
        # A stream lives on after its grammar has ended.
        has_ended = structured.grammar.is_terminated() or not stops.isdisjoint(kept)
        if len(kept) == len(drafts) or is_reasoning or has_ended:
            return drafts
        if self._bitmask is None:
            self._bitmask = manager.backend.allocate_token_bitmask(1)

        grammar, num_accepted = structured.grammar, len(kept)
        grammar.accept_tokens(request.request_id, kept)
        while len(kept) < len(drafts) and not grammar.is_terminated():
            grammar.fill_bitmask(self._bitmask, 0)
            is_spaced = self._text_of((kept or request.all_token_ids)[-1]).endswith((":", ","))
            if (token := self._choose(self._bitmask.numpy().tobytes(), is_spaced)) is None:
                break
            kept.append(token)
            # The back ends differ in how they take a stop token back.
            if token in stops or not grammar.accept_tokens(request.request_id, [token]):
                break
            num_accepted += 1
        if num_accepted:
            grammar.rollback(num_accepted)
        return kept

    def _forced_token(self, bitmask: bytes, is_spaced: bool) -> int | None:
        """The longest token of the text that has to come next, apart from any white space."""
        bits = np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little")
        # A tokenizer may have tokens that the model lacks.
        [allowed] = bits[: self._manager.vllm_config.model_config.get_vocab_size()].nonzero()
        if not 0 < len(allowed) <= _MOST_ALLOWED:
            return None
        texts = {token: self._text_of(token) for token in allowed.tolist()}
        words = sorted({text.lstrip() for text in texts.values()} - {""})
        # A word that is only the start of the next leaves open what that one settles.
        ends = [a for a, b in zip(words, [*words[1:], ""], strict=False) if not b.startswith(a)]
        forced = commonprefix(ends)  # noqa: RUF071

        def merit(token: int) -> tuple[int, int, int]:
            text, word = texts[token], texts[token].lstrip()
            # JSON mostly has a space after a colon or a comma, and none elsewhere.
            return text == " " * is_spaced + word, len(word), -token

        fitting = [
            t for t, text in texts.items() if text.strip() and forced.startswith(text.lstrip())
        ]
        return max(fitting if words else texts, key=merit, default=None)
