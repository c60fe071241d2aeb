"""Refusing the requests that pass vLLM's validation and would then stop its engine."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from msgspec import MsgspecError, msgpack
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.engine.input_processor import InputProcessor

from hpu_specdec.compat import structured_output
from hpu_specdec.compat.callers import nearest_caller
from hpu_specdec.compat.server.middleware import validating
from hpu_specdec.compat.server.predictions import set_prediction
from hpu_specdec.compat.server.refusals import RequestRefused
from hpu_specdec.config.validation import unsupported_in_request

MAX_NESTING = 128


def validate_request(prompt: Sequence[int], params: SamplingParams) -> VllmConfig:
    """Return the config of the engine that the request is for."""
    processor = nearest_caller(InputProcessor)
    assert processor is not None, "vLLM validates requests only in its InputProcessor"
    with validating():
        for name, complaint in unsupported_in_request(params):
            raise RequestRefused(f"hpu-specdec {complaint}.", parameter=name)
        vocab_size = processor.model_config.get_vocab_size()
        check_prompt(prompt, vocab_size)
        set_prediction(params, processor.tokenizer, vocab_size)
        check_transport(params)
        structured_output.check_grammar(params, processor.tokenizer)
    return processor.vllm_config


def check_prompt(tokens: Sequence[int], vocab_size: int) -> None:
    """vLLM passes any id of the tokenizer's, and the embedding may lack some of them."""
    if (token := max(tokens, default=0)) >= vocab_size:
        raise RequestRefused(f"Token id {token} is outside the vocabulary of {vocab_size}.")


def check_transport(params: SamplingParams) -> None:
    """If the engine cannot decode a request, its input thread dies and it serves no other."""
    sent = copy(params)
    sent.extra_args = None
    if params.seed is not None and params.seed + params.n > 2**64:
        rule = f"The n answers take the seeds from seed on, and the last is {2**64 - 1}."
        raise RequestRefused(rule, parameter="seed")
    try:
        options = msgpack.encode(sent)
        msgpack.decode(options, type=type(params))
    except (TypeError, OverflowError, RecursionError, MsgspecError) as error:
        raise RequestRefused(f"The sampling options are not valid: {error}") from None
    _check_nesting(msgpack.decode(options), "The sampling options")

    name = "vllm_xargs and other extra_args"
    try:
        # An offline caller may put any object here. Whether that can be sent is for vLLM to say.
        extra_args = msgpack.decode(msgpack.encode(params.extra_args, enc_hook=lambda _: None))
    except (OverflowError, RecursionError, MsgspecError) as error:
        raise RequestRefused(f"{name} are not valid: {error}") from None
    _check_nesting(extra_args, name)


def _check_nesting(value: dict | None, name: str) -> None:
    """The engine pickles a request for its workers, and stops if that recurses too deeply."""
    level: list[Any] = [value or {}]
    for _ in range(MAX_NESTING):
        containers = [v.values() if isinstance(v, dict) else v for v in level]
        level = [v for values in containers for v in values if isinstance(v, dict | list)]
        if not level:
            return
    raise RequestRefused(f"{name} are nested more than {MAX_NESTING} levels deep.")
