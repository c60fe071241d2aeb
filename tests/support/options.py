"""The sampling options as vLLM defines them, applied to `transformers`' logits one at a time."""

from collections import Counter

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from hpu_specdec.ops.sample.noise import gumbel
from hpu_specdec.runner.states.slot_tables import seed_words
from tests.support.checkpoints.reference import load_target


def vllms_cut(logits, top_k, top_p):
    """[T, V] logits that have had their temperature, with a k and a p for each row or None."""
    return apply_top_k_top_p_pytorch(logits.clone(), top_k, top_p)


def processed(logits, prompt, output, options):
    """The [V] logits from which the token after `output` is drawn at temperature 1."""
    logits, get = logits.clone(), options.get
    for token, bias in get("logit_bias", {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(output).items():
        logits[token] -= get("frequency_penalty", 0) * count + get("presence_penalty", 0)

    banned = set(range(len(logits))) - set(get("allowed_token_ids", range(len(logits))))
    if len(output) < get("min_tokens", 0):
        banned |= set(get("stop_token_ids", ())) | {1}
    for word in get("bad_words", ()):
        *before, last = (int(name[1:]) for name in word.split())
        if output[len(output) - len(before) :] == before:
            banned.add(last)
    logits[list(banned)] = -torch.inf

    if (forced := forced_end(prompt + output, options)) is not None:
        logits[forced] = 1e9

    logits /= get("temperature") or 1
    logits[logits.softmax(0) < get("min_p", 0) * logits.softmax(0).max()] = -torch.inf
    top_k, top_p = min(get("top_k", len(logits)), len(logits)), get("top_p")
    return vllms_cut(logits[None], torch.tensor([top_k]), top_p and torch.tensor([top_p]))[0]


def forced_end(text, options):
    """The next token of the end of reasoning, if the thinking budget has been used up."""
    if (budget := options.get("thinking_token_budget")) is None:
        return None
    start, end = options["reasoning_markers"]
    began, ended = (
        max((n for n in range(len(text)) if text[n : n + len(marker)] == marker), default=-1)
        for marker in (start, end)
    )
    if began <= ended or len(text) - began - len(start) < budget:
        return None
    return end[max(n for n in range(len(end)) if text[len(text) - n :] == end[:n])]


def noise(seed, position, tokens):
    seeds = torch.tensor([seed_words(seed)], dtype=torch.int32)
    return gumbel(seeds, torch.tensor([position]).int(), tokens.int())[0]


def assert_follows(target, answer, options):
    """Each token is the one that its options, its history and its seed call for."""
    tokens = torch.tensor([answer.prompt + answer.tokens])
    every = load_target(str(target))(tokens).logits[0]
    for index, token in enumerate(answer.tokens):
        position = len(answer.prompt) + index - 1
        logits = processed(every[position], answer.prompt, answer.tokens[:index], options)
        if options.get("temperature"):
            logits += noise(options["seed"], position, torch.arange(len(logits)))
        assert token == logits.argmax(), f"token {index} under {options}"
