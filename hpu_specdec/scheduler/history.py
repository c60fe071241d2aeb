"""Which texts a request may draft from: its prediction, and the answers that it shares.

A client can tell which drafts were accepted, and so can read whatever it drafts from. Each text in
the corpus therefore has a tag, and a request is given only the tags that it may read.
"""

import secrets
from collections import OrderedDict
from itertools import count
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from hpu_specdec.config.settings import PREDICTION, allows_capture, corpus_size, settings_of
from hpu_specdec.config.widths import has_lookup
from hpu_specdec.ops.corpus import LONGEST_MATCH, NO_TAG
from hpu_specdec.scheduler.corpus import CorpusWriter
from hpu_specdec.scheduler.lora import salt_of

_MOST_GROUPS = 2**16  # Beyond these, the history that was used longest ago is lost.
# Many answers begin alike, but a prediction is for this very answer.
_ANSWER_STARTS, _PREDICTION_STARTS = 2, LONGEST_MATCH


class CorpusTags(NamedTuple):
    prediction: int = NO_TAG
    history: int = NO_TAG


NO_TAGS = CorpusTags()


class _Prediction(NamedTuple):
    token_ids: list[int]
    salt: str
    tag: int


class History:
    """A group is the requests that have one salt and one adapter."""

    def __init__(self, config: VllmConfig) -> None:
        settings = settings_of(config)
        self._mode, self._is_drafted = settings.history, has_lookup(config)
        self.corpus = CorpusWriter(corpus_size(settings))
        self._groups: OrderedDict[tuple[int | None, str], int] = OrderedDict()
        self._tags: dict[str, CorpusTags] = {}  # of the requests
        self._predictions: dict[str, _Prediction] = {}
        # No tag is given twice. They are secret, or clients could aim at each other's rows.
        secret = secrets.randbits(31) | 1
        self._new_tags = (number * secret % 2**31 for number in count(1))

    def admit(self, request: Request) -> CorpusTags:
        """A request is getting a slot, perhaps not for the first time."""
        assert request.sampling_params is not None
        key = request.request_id
        prediction = (request.sampling_params.extra_args or {}).get(PREDICTION)
        tags = CorpusTags(history=self._group_tag(request))
        if prediction and self._is_drafted:
            self._predictions[key] = own = self._prediction(prediction, salt_of(request))
            tags = tags._replace(prediction=own.tag)
        self._tags[key] = tags
        return tags

    def match(self, request: Request) -> int:
        """So many of its last tokens, at least, occur in a text that it may read."""
        if not any(tags := self._tags.get(request.request_id, NO_TAGS)):
            return 0
        last_tokens = request.output_token_ids[-LONGEST_MATCH:]
        if not last_tokens:  # Its answer should begin as any prediction does.
            return LONGEST_MATCH if tags.prediction else 0
        return max(self.corpus.match(last_tokens, tag) for tag in tags if tag)

    def finish(self, request: Request) -> None:
        """An aborted answer is kept too, since that is how vLLM ends one at a stop string."""
        assert request.sampling_params is not None
        tags = self._tags.pop(request.request_id, NO_TAGS)
        self._predictions.pop(request.request_id, None)
        is_sound = request.status != RequestStatus.FINISHED_ERROR and request.num_output_tokens
        # vLLM drops the salt of all but the first piece of streamed input.
        is_sound = is_sound and request.streaming_queue is None
        if tags.history and is_sound and allows_capture(request.sampling_params):
            self.corpus.add(request.output_token_ids[:], tags.history, _ANSWER_STARTS)
            self.corpus.count_tokens(tags.history)

    def reset(self) -> None:
        """No request gets the old tags again, so their texts are only waiting to be overwritten."""
        self._groups.clear()

    def _prediction(self, token_ids: list[int], salt: str) -> _Prediction:
        """The n answers to one request share a copy, and a preempted request keeps its own."""
        for each in self._predictions.values():
            if each.salt == salt and each.token_ids == token_ids:
                return each
        self.corpus.add(token_ids, tag := next(self._new_tags), _PREDICTION_STARTS)
        return _Prediction(token_ids, salt, tag)

    def _group_tag(self, request: Request) -> int:
        salt = salt_of(request)
        if self._mode == "off" or (self._mode == "salt" and not salt):
            return NO_TAG
        group = request.lora_request.lora_int_id if request.lora_request else None, salt
        self._groups[group] = self._groups.pop(group, NO_TAG) or next(self._new_tags)
        if len(self._groups) > _MOST_GROUPS:
            self._groups.popitem(last=False)
        return self._groups[group]
