"""Our operations, and the facts that we take on trust, as small functions with inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpu_specdec.devices import Device
from hpu_specdec.devices.kernels import Kernels
from hpu_specdec.devices.layers import Experts, FP8Linear, MXFP4Linear, RMSNorm, Rotary, linear_of
from hpu_specdec.ops import (
    beams,
    branches,
    calibration,
    corpus,
    experts,
    finite,
    lookup,
    recurrence,
    trees,
)
from hpu_specdec.ops.attention import dense, flat
from hpu_specdec.ops.attention.cache import gather_blocks, write_cache
from hpu_specdec.ops.attention.metadata import Window, blocks_in_window, build_attention_metadata
from hpu_specdec.ops.fp8 import FP8, FP8_MAX, quantise
from hpu_specdec.ops.input_batch import new_upload, split_upload
from hpu_specdec.ops.layers import rms_norm
from hpu_specdec.ops.layout import lay_out_tokens, pick
from hpu_specdec.ops.mxfp4 import GROUP_SIZE
from hpu_specdec.ops.pruning import keep_best, prune
from hpu_specdec.ops.sample import logits_processors as processors
from hpu_specdec.ops.sample import logprobs, noise, sampling
from hpu_specdec.ops.sample.truncation import keep_for_draw, truncate, truncate_small

_SIZE, _BLOCK, _VOCAB = 64, 16, 500


class TinyModel(nn.Module):
    """It has each layer and kernel that a device replaces, and a table for graphs to write."""

    table: Tensor  # [8, size]

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(_VOCAB, _SIZE)
        self.linear = nn.Linear(_SIZE, _SIZE)
        self.norm = RMSNorm(_SIZE, 1e-5)
        nn.init.normal_(self.norm.weight)
        self.rotary = Rotary(torch.rand(_VOCAB, _SIZE // 2))
        self.experts = _experts(linear_of)
        self.biased_experts = _experts(lambda w: linear_of(w, torch.randn(len(w))), "swigluoai")
        self.layer_norm = nn.LayerNorm(_SIZE)
        self.register_buffer("table", torch.zeros(8, _SIZE))
        self.kernels = kernels
        self.requires_grad_(False).to(dtype)

        # These follow the change of dtype, which would widen them.
        torch.manual_seed(0)
        self.mxfp4_experts = _experts(_in_mxfp4, "swigluoai")
        self.fp8_layers = nn.ModuleList()
        for scale in (None, torch.tensor([2.0**-5])):

            def in_fp8(weight: Tensor, scale: Tensor | None = scale) -> nn.Module:  # [out, in]
                return FP8Linear(*quantise(weight), input_scale=scale)

            self.fp8_layers.extend([in_fp8(torch.randn(_SIZE, _SIZE) / 8), _experts(in_fp8)])
        self.fp8_layers.extend([in_blocks(torch.randn(_SIZE, _SIZE) / 8, 32), _experts(in_blocks)])


def _experts(linear: Callable[[Tensor], nn.Module], activation: str = "silu") -> Experts:
    weights = torch.randn(8, 64, _SIZE) / 8, torch.randn(8, _SIZE, 32) / 8
    return Experts(map(linear, weights[0]), map(linear, weights[1]), activation)


def in_blocks(weight: Tensor, size: int = 32) -> FP8Linear:  # [out, in]
    scales = weight.unflatten(1, (-1, size)).unflatten(0, (-1, size)).abs().amax((1, 3)) / FP8_MAX
    scales = scales.repeat_interleave(size, 0)
    codes = (weight / scales.repeat_interleave(size, 1)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return FP8Linear(codes, scales, size)


def _in_mxfp4(like: Tensor) -> MXFP4Linear:  # [out, in]
    """Random codes, with scales of 2 ** -6 to 2 ** -4."""
    outputs, inputs = like.shape
    codes = _ints(256, outputs, inputs // 2).byte()
    exponents = _ints(124, outputs, inputs // GROUP_SIZE, low=121).byte()
    return MXFP4Linear(codes, exponents, torch.randn(outputs).bfloat16())


_BOTH = (torch.float32, torch.bfloat16)


class Check(NamedTuple):
    name: str
    function: Callable[..., Any]  # It takes a `TinyModel`, then the inputs.
    inputs: Callable[[], list[Tensor]]  # new values at each call
    dtypes: tuple[torch.dtype, ...] = _BOTH[:1]  # of the model, and of the inputs that are floats
    tolerance: float | None = None  # if not that of the dtype
    applies_to: Callable[[Device], bool] = lambda _: True


CHECKS: list[Check] = []


def _check(name: str, *fields: Any, **named: Any) -> Callable[[Callable], None]:
    return lambda function: CHECKS.append(Check(name, function, *fields, **named))


def _ints(high: int, *shape: int, low: int = 0) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.int32)


def _seeds(rows: int) -> Tensor:  # [rows, 2]
    return _ints(2**31, rows, 2, low=-(2**31))


def _pass(rows: int, blocks: int = 2) -> list[Tensor]:
    """Return the starts and the upload of requests with up to 4 tokens, and so many blocks each."""
    upload, input_batch, listed = new_upload(rows, rows * blocks)
    requests, each = torch.arange(rows), torch.arange(rows * blocks)
    input_batch.query_lens[:], input_batch.query_start_loc[:] = _ints(5, rows, low=1), 4 * requests
    input_batch.block_start_loc[:] = blocks * requests
    listed.block_ids[:], listed.req_indices[:] = 1 + torch.randperm(len(each)), each // blocks
    listed.positions[:] = each % blocks * _BLOCK
    return [_ints(blocks * _BLOCK - 4, rows), upload]


def _metadata(starts: Tensor, upload: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    input_batch, blocks = split_upload(upload, starts.shape[0])
    layout = lay_out_tokens(input_batch, starts, blocks, 4 * input_batch.num_reqs, _BLOCK)
    return build_attention_metadata(layout, blocks, input_batch.num_reqs, _BLOCK, dtype, **options)


@_check("embedding, linear and activation", lambda: [_ints(_VOCAB, 5)], _BOTH)
def _(model: TinyModel, tokens: Tensor) -> Tensor:
    gate, up = model.linear(model.embedding(tokens)).split([_SIZE // 2] * 2, dim=1)
    return F.silu(gate) * up


@_check("RMSNorm, fused and plain", lambda: [torch.randn(5, _SIZE) for _ in range(2)], _BOTH)
def _(model: TinyModel, values: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
    return *model.norm(values, residual), rms_norm(values, model.norm.weight, 1e-5)


@_check("rotary embedding", lambda: [_ints(_VOCAB, 5), torch.randn(5, _SIZE)], _BOTH)
def _(model: TinyModel, positions: Tensor, values: Tensor) -> Tensor:
    return model.rotary(positions, values)[0]


@_check("attention metadata, with int32 arithmetic", lambda: _pass(3))
def _(model: TinyModel, starts: Tensor, upload: Tensor) -> tuple[Tensor, ...]:
    return tuple(_metadata(starts, upload, torch.float32, window=Window(9), hides_first_key=True))


def _heads(num_queries: int, num_keys: int) -> list[Tensor]:
    return [torch.randn(1, 4, num_queries, _SIZE), *torch.randn(2, 1, 2, num_keys, _SIZE)]


@_check("dense attention in a decode", lambda: [*_pass(1), *_heads(4, 2 * _BLOCK)], _BOTH)
def _(model: TinyModel, starts: Tensor, upload: Tensor, *heads: Tensor) -> Tensor:
    return model.kernels.dense_attention(
        *heads, _metadata(starts, upload, heads[0].dtype).mask, 0.125
    )


@_check("dense attention, masked", lambda: [torch.randn(128, 256), *_heads(128, 256)], _BOTH)
def _(model: TinyModel, mask: Tensor, *heads: Tensor) -> Tensor:
    return model.kernels.dense_attention(*heads, mask, 0.125)


@_check("dense attention, causal", lambda: _heads(128, 128), _BOTH)
def _(model: TinyModel, *heads: Tensor) -> Tensor:
    return model.kernels.dense_attention(*heads, None, 0.125)


@_check(
    "an image encoder's attention, with a mask on the keys alone",
    lambda: [torch.randn(1, 1, 1, 256) * 3, *torch.randn(3, 1, 2, 256, 72)],
    _BOTH,
)
def _(model: TinyModel, mask: Tensor, *heads: Tensor) -> Tensor:
    return model.kernels.encoder_attention(*heads, mask, 0.125)


@_check(
    "flat attention over 1,024 blocks",
    lambda: [torch.randn(32, 4, 2, _SIZE), *torch.randn(2, 1025, _BLOCK, _SIZE), *_pass(32, 32)],
    _BOTH,
)
def _(model: TinyModel, queries: Tensor, keys: Tensor, values: Tensor, *rest: Tensor) -> Tensor:
    metadata = _metadata(rest[0], rest[1], queries.dtype)
    pages = metadata.block_ids.unsqueeze(1)
    runs = [(gather_blocks(cache, half) for cache in (keys, values)) for half in pages.chunk(2)]
    add_up, fp32 = model.kernels.sum_by_request, model.kernels.fp32_softmax
    kernels = flat.FlatKernels(add_up=add_up, fp32_softmax=fp32)
    return flat.flat_attention(queries, runs, metadata, 0.125, kernels)


@_check(
    "attention in slices, by the sums of their softmaxes",
    lambda: [torch.randn(128, 128), torch.tensor([0, 0, -torch.inf]), *_heads(128, 512)],
    _BOTH,
    applies_to=lambda device: device.gives_softmax_sums(),
)
def _(model: TinyModel, mask: Tensor, slices: Tensor, *heads: Tensor) -> Tensor:
    queries, keys, values = heads
    attend = partial(model.kernels.attention_with_sums, scale=0.125)
    return dense.sliced_attention(queries, keys, values, mask, slices, None, attend)


@_check(
    "products with an FP8 cache that is not widened",
    lambda: [torch.randn(2, 2, 4, _SIZE), torch.randn(3, 2, _BLOCK, _SIZE), _ints(2, 3)],
    _BOTH[1:],
    applies_to=lambda device: device.kernels.fp8.multiply is not None,
)
def _(model: TinyModel, queries: Tensor, blocks: Tensor, req_indices: Tensor) -> Tensor:
    blocks = (blocks * 2).floor().clamp(-8, 8) / 8  # FP8 holds these exactly.
    if not hasattr(model.kernels, "fp8"):
        return flat.times_blocks(flat.times_blocks(queries, blocks, req_indices) / 8, blocks, None)
    casts, scale = cast(Any, model.kernels.fp8), blocks.new_full((1,), 0.125, dtype=torch.float32)
    codes = casts.encode(blocks.flatten(0, 2), scale).view(blocks.shape)
    return casts.multiply(
        casts.multiply(queries, codes, req_indices, scale) / 8, codes, None, scale
    )


def _rows() -> list[Tensor]:
    return [torch.randperm(8)[:3], torch.randn(3, _SIZE)]


@_check("a graph sees its own write to a cache", _rows, _BOTH)
def _(model: TinyModel, rows: Tensor, values: Tensor) -> Tensor:
    write_cache(model.table, rows, values)
    return gather_blocks(model.table.view(-1, 1, _SIZE), rows.unsqueeze(1))


@_check("a graph without outputs still writes its table", _rows)
def _(model: TinyModel, rows: Tensor, values: Tensor) -> None:
    before = values.new_zeros(values.shape).copy_(model.table.index_select(0, rows))
    model.table.index_copy_(0, rows, before + F.pad(values[:, 1:], (0, 1), value=-1))


@_check(
    "int32 wraps around in the noise hash", lambda: [_seeds(8), _ints(2**20, 8), _ints(2**18, 64)]
)
def _(model: TinyModel, seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    return (noise.uniform(seeds, positions, tokens) * 2**24).int()


@_check("sampling", lambda: [torch.randn(8, _VOCAB), _ints(3, 8).float(), _seeds(8), _ints(99, 8)])
def _(model: TinyModel, logits: Tensor, *options: Tensor) -> Tensor:
    # vLLM cuts the padding off a vocabulary in this way, also where it has none.
    return sampling.greedy(sampling.with_noise(logits[..., :_VOCAB], *options))


@_check("argmax gives a valid id for NaN", lambda: [torch.randn(4, _VOCAB).log()])
def _(model: TinyModel, logits: Tensor) -> Tensor:
    tokens = sampling.greedy(logits)
    return (tokens >= 0) & (tokens < _VOCAB)


def _some_not_finite() -> list[Tensor]:
    values = torch.randn(8, 256)
    values[torch.randperm(8)[:4], 7] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e20])
    return [values, _ints(99, 8)]


@_check("numbers that are not finite are noticed", _some_not_finite, dtypes=_BOTH)
def _(model: TinyModel, values: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    stored = finite.zero_overflow(values)
    are_finite = finite.is_finite(finite.nan_on_overflow(stored, values))
    return stored, finite.mark_failures(positions, are_finite, positions)


@_check("synthetic acceptance", lambda: [_ints(_VOCAB, 8, 4), torch.rand(3), _seeds(8)])
def _(model: TinyModel, input_ids: Tensor, rates: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    counts, positions = 1 + input_ids[:, 0] % 4, input_ids[:, 1]
    return sampling.accept_synthetic(input_ids, input_ids + 1, counts, rates, seeds, positions)


def _cutoffs() -> list[Tensor]:
    by_mass = torch.rand(1) < 0.5
    limits = torch.rand(8) if by_mass else _ints(50, 8, low=1).float()
    return [torch.randn(8, _VOCAB) * 3, torch.rand(8) + 0.5, limits, torch.zeros(8), by_mass]


@_check("top-k and top-p, which need exact float32", _cutoffs)
def _(model: TinyModel, *arguments: Tensor) -> Tensor:
    return truncate(*arguments, model.kernels.cutoff)  # type: ignore


@_check("top-p among a draw's candidates", lambda: [*torch.randn(2, 8, 5000), torch.rand(8)])
def _(model: TinyModel, logits: Tensor, noise: Tensor, shares: Tensor) -> Tensor:
    options = shares + 0.5, shares * 0.5 + 0.4, model.kernels.cutoff_for_draw
    return sampling.greedy(keep_for_draw(logits, logits + noise, *options))


@_check(
    "a small top-k, from block maxima",
    lambda: [torch.randn(8, 5000) * 3, _ints(50, 8, low=1).float(), torch.rand(8)],
)
def _(model: TinyModel, logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    return truncate_small(logits, top_p + 0.5, top_k, top_p, top_p * 0)


def _history() -> list[Tensor]:
    logits, input_ids, counts = torch.randn(2, 4, 8), _ints(8, 2, 4), _ints(3, 2, 8).float()
    penalties, flags = torch.rand(2, 3) + 1, torch.rand(4, 2, 8) < 0.5
    return [logits, input_ids, counts, penalties, _ints(8, 2, 8), *flags]


@_check("penalties and bad words, whose tallies repeat indices", _history)
def _(model: TinyModel, logits: Tensor, input_ids: Tensor, counts: Tensor, *rest: Tensor) -> Tensor:
    penalties, tokens, in_prompt, *flags = rest
    parents, ancestors = trees.build_tree(trees.chain_parents(input_ids), 3)
    logits = processors.apply_penalties(logits, input_ids, ancestors, counts, in_prompt, penalties)
    return processors.ban_words(logits, input_ids, parents, 3, processors.Words(tokens, *flags))


@_check("grammar masks", lambda: [torch.randn(4, 60), _seeds(4)])
def _(model: TinyModel, logits: Tensor, masks: Tensor) -> Tensor:
    return processors.apply_grammar_bitmask(logits, masks)


@_check("logprobs", lambda: [torch.randn(4, _VOCAB), _ints(_VOCAB, 4)])
def _(model: TinyModel, logits: Tensor, tokens: Tensor) -> Tensor:
    return logprobs.logprobs_table(logits, tokens, 5)


@_check("lookup", lambda: [_ints(3, 6, _BLOCK), _ints(3, 3), *_pass(3)])
def _(model: TinyModel, texts: Tensor, last: Tensor, starts: Tensor, upload: Tensor) -> Any:
    input_batch, blocks = split_upload(upload, 3)
    return lookup.continue_match(
        texts, blocks, input_batch.block_start_loc, starts + 1, last, 4, 3, 6
    )


@_check(
    "searching the corpus",
    lambda: [_ints(3, corpus.num_cells(64)), _ints(3, 4, 16), _seeds(4), corpus.hash_weights()],
)
def _(model: TinyModel, table: Tensor, endings: Tensor, tags: Tensor, weights: Tensor) -> Any:
    small = tags[:, 0].bitwise_and(1) + 1
    found = corpus.find_candidates(table, endings, small, weights, 5)
    return corpus.hashes_of(endings, tags[:, 1], weights), *corpus.vote(*found, small * 2, True)


@_check(
    "choosing a tree, and accepting a path of it",
    lambda: [torch.randn(16, 3, 200) * 3, _ints(200, 16, 4), _ints(9, 16)],
)
def _(model: TinyModel, logits: Tensor, branch: Tensor, counts: Tensor) -> Tensor:
    found = beams.start_beams(branch[:, 0], counts % 4, counts == 0, 3, 3)
    for depth in range(3):
        found = beams.extend_beams(found, depth, logits * (1 + depth / 8), None)
    scores, sources = lookup.match_scores(counts, 3).unsqueeze(1), counts.unsqueeze(1) % 2
    offer = branches.Branches(branch.unsqueeze(1), scores, sources)
    found = branches.add_branches(found, offer, counts == 0, counts == 0)
    input_ids, parents, *_ = beams.best_nodes(found, 8)
    sampled = input_ids[:, 1:2].expand(-1, 8)
    path, num_committed = trees.accepted_path(
        input_ids, sampled, trees.build_tree(parents, 3), counts, 4
    )
    return torch.cat([parents, path, pick(input_ids, num_committed).unsqueeze(1)], 1)


@_check("keeping the likeliest drafts", lambda: [-torch.rand(3, 4).cumsum(1), _pass(3)[1]])
def _(model: TinyModel, scores: Tensor, upload: Tensor) -> Tensor:
    input_batch, _ = split_upload(upload, 3)
    path, lengths = (scores * 0).int() + 1, input_batch.query_lens
    claims, counts = calibration.claims_of(scores, path), scores.new_zeros(2, calibration.NUM_BINS)
    chances = calibration.calibrated(
        claims, calibration.counted(counts, claims, lengths, path, lengths)
    )
    return torch.cat(prune(input_batch, keep_best(input_batch, chances, 7), 4, 7)[1])


def _routed() -> list[Tensor]:
    return [torch.randn(5, _SIZE), torch.rand(5, 8).argsort().float()]


def _route(logits: Tensor, *options: Any) -> tuple[Tensor, Tensor]:  # as in `experts.route`
    chosen, weights = experts.route(logits, experts.Routing(2, *options))
    return chosen, weights.to(logits.dtype)


@_check("experts, fused", _routed, _BOTH)
def _(model: TinyModel, hidden: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    in_groups = _route(logits, False, "sigmoid", 2, 1)
    return model.experts(hidden, *_route(logits)), model.biased_experts(hidden, *in_groups)


# The host leaves the inputs as they are, and a card rounds them to three bits.
@_check("FP8 products, with dynamic, static and block scales", _routed, _BOTH[1:], tolerance=0.2)
def _(model: TinyModel, hidden: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    layers, routed = list(model.fp8_layers), (hidden, *_route(logits))
    return *(each(hidden) for each in layers[::2]), *(each(*routed) for each in layers[1::2])


@_check("the experts of one token, gathered", _routed, _BOTH[1:], tolerance=0.2)
def _(model: TinyModel, hidden: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    layers = model.experts, model.biased_experts, model.fp8_layers[1], model.fp8_layers[5]
    return tuple(each(hidden[:1], *_route(logits[:1])) for each in layers)


@_check("experts in MXFP4", _routed, _BOTH[1:], applies_to=lambda device: device.kernels.has_mxfp4)
def _(model: TinyModel, hidden: Tensor, logits: Tensor) -> Tensor:
    return model.mxfp4_experts(hidden, *_route(logits))


@_check("other models' layers", lambda: [torch.randn(5, _SIZE)], _BOTH)
def _(model: TinyModel, values: Tensor) -> tuple[Tensor, ...]:
    activations = F.gelu(values, approximate="tanh"), values.relu().pow(2), values.floor()
    routing = values.softmax(1), values.max(1)[0], values.int() / 4
    return model.layer_norm(values), *activations, *routing


@_check("the blocks within a window", lambda: _pass(3, 6))
def _(model: TinyModel, starts: Tensor, upload: Tensor) -> Tensor:
    input_batch, blocks = split_upload(upload, 3)
    layout = lay_out_tokens(input_batch, starts, blocks, 4 * input_batch.num_reqs, _BLOCK)
    return blocks_in_window(layout, blocks, 3, _BLOCK, Window(20)).data


@_check(
    "attention with a soft cap, and with sinks", lambda: [torch.randn(4), *_heads(128, 128)], _BOTH
)
def _(model: TinyModel, sinks: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Any:
    inputs = queries, keys, values, dense.causal_mask(queries)
    capped = dense.unfused_attention(*inputs, 0.125, 2.0)[0]
    return capped, model.kernels.dense_attention(*dense.with_sinks(*inputs, sinks * 8), 0.125)


def _recurrent() -> list[Tensor]:
    vectors = F.normalize(torch.randn(3, 2, 2, 5, 16), dim=4)
    return [torch.randn(2, 2, 16, 16), _ints(6, 2), *torch.randn(2, 2, 2, 5, 1), *vectors]


@_check("the gated delta rule, which needs exact float32", _recurrent)
def _(
    model: TinyModel, state: Tensor, num_committed: Tensor, *rest: Tensor
) -> tuple[Tensor, Tensor]:
    betas, times, queries, keys, values = rest
    tokens = recurrence.ScanInputs(queries, keys, values, -F.softplus(times), betas.sigmoid())
    outputs, updates = recurrence.deferred_scan(state, tokens)
    return outputs, recurrence.apply_updates(state, updates, num_committed)


def check_table(device: Device) -> tuple[str, dict[str, float]]:
    """Whether a table keeps its values between the graph that reads it and the one that writes it.

    Intel's bridge may use the memory of a graph's input for what that graph computes. Recurrent
    states and the sampler's counts would then be overwritten without an error.
    """
    # It has 2 MiB, about one layer's recurrent state for one request. Its sums are exact.
    expected = torch.randint(-99, 99, (64, 8192)).float()
    state: Any = nn.Module()
    state.register_buffer("table", expected.clone())
    device.load_module(state)

    def read_rows(rows: Tensor) -> tuple[Tensor, Tensor]:  # [R] -> [R, X], [N, X]
        """The second result is the table's last use, and would fit its memory."""
        return state.table.index_select(0, rows) + 1, state.table * 2 + 1

    def write_rows(rows: Tensor, values: Tensor) -> None:  # [R], [R, X]
        state.table.index_copy_(0, rows.long(), values)

    read = device.graphs.wrap("doctor", read_rows, state)
    write = device.graphs.wrap("doctor", write_rows, state)
    for _ in range(device.graphs.warm_up_runs + 3):
        rows = torch.randperm(len(expected))[:4]
        uploaded = device.upload(rows.int())
        write(uploaded, read(uploaded)[0])
        expected[rows] += 1
    if wrong := int((device.read(state.table)() != expected).sum()):
        raise AssertionError(
            f"{wrong:,} of its values were overwritten; set PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE=0"
        )
    return "it keeps its values", {}
