"""The limits on requests, and the sizes that suit each device. The tuner reads these too."""

from dataclasses import dataclass, replace

MAX_DRAFTS = 64
MAX_DEPTH = 16  # of a tree, and of the drafts of a head or a draft model
MAX_TREE_NODES = 128
MAX_LOGPROBS = 128
MAX_PREDICTION_TOKENS, MAX_PREDICTION_BYTES = 2**15, 2**17
# Words are tokenised after they are checked, each with and without a space before it. A token
# takes at least a byte, and a tokenizer may add a space of its own.
MAX_BAD_WORD_BYTES = 8192
MAX_BAD_WORD_TOKENS = 2 * MAX_BAD_WORD_BYTES
_USUAL_WIDTH = 9  # The limits on a decode are for queries of up to this many tokens.


@dataclass(frozen=True)
class Limits:
    """The sizes of a pass on one kind of device. A larger batch is split into several passes."""

    block_size: int  # unless the user sets one
    min_context: int  # attention over fewer tokens costs too little to be worth another graph
    min_prefill_tokens: int
    max_prefill_tokens: int
    min_image_tokens: int  # in the smallest bucket of an image encoder
    prefill_batch_sizes: tuple[int, ...]  # A prefill's requests are padded to one of these.
    context_slice: int  # keys of a long prompt that share a softmax; see `sliced_attention`
    keys_per_token: int  # A query scores this many keys for the cost of its matrix products.
    free_tokens: int  # A decode of so many tokens takes little longer than one of a single token.
    max_decode_batch: int
    max_sampled_batch: int  # requests whose logits are held at once
    max_decode_context: int  # tokens that one pass gathers, or one full sequence if that is more
    # A pass may have more, if their keys and values fit these bytes: in one layer, and in all.
    max_decode_bytes: tuple[int, int]
    min_trimmed_context: int | None  # From so many tokens on, a decode has finer sizes in blocks.
    max_cache_tokens: int  # in the KV cache, or one full sequence if that is more
    max_region_layers: int  # decoder layers in one graph
    fine_buckets: bool  # two sizes of a batch or a prefill for each doubling, not one
    skips_padded_blocks: bool  # whether attention in float32 reads only the blocks that it needs
    steps_per_timing: int  # One step in so many is timed.

    @property
    def max_masked_context(self) -> int:
        """A chunk with more keys runs alone, and most of them are cut into slices."""
        return 2 * self.context_slice

    def for_width(self, width: int) -> "Limits":
        """Longer queries leave room for fewer requests, so that a pass needs no more memory."""
        factor = 1 << (cdiv(width, _USUAL_WIDTH) - 1).bit_length()
        return replace(
            self,
            max_decode_batch=max(self.max_decode_batch // factor, 1),
            max_sampled_batch=max(self.max_sampled_batch // factor, 1),
            max_decode_context=self.max_decode_context // factor,
        )


# Every shape is a compilation, and small ones leave the card idle.
GAUDI = Limits(
    block_size=128,
    min_context=1024,
    min_prefill_tokens=128,
    max_prefill_tokens=2048,
    min_image_tokens=256,
    prefill_batch_sizes=(1, 32),
    context_slice=8192,
    keys_per_token=26_000,  # for Llama-3.1-8B
    free_tokens=128,
    max_decode_batch=256,
    max_sampled_batch=64,
    max_decode_context=2**19,
    max_decode_bytes=(8 * 2**30, 96 * 2**30),  # The second is the cache of a Gaudi 3.
    min_trimmed_context=2**14,
    max_cache_tokens=2**24,  # This keeps the rows of a cache within int32.
    max_region_layers=8,
    fine_buckets=False,
    skips_padded_blocks=False,
    steps_per_timing=32,  # Each timestamp makes the host wait for the bridge's threads.
)

# Padding costs real time here, and past these sizes a larger pass is no more efficient.
CPU = Limits(
    block_size=32,
    min_context=128,
    min_prefill_tokens=16,
    max_prefill_tokens=256,
    min_image_tokens=16,
    prefill_batch_sizes=(1, 16),
    context_slice=2**30,  # A mask costs little beside this device's products.
    keys_per_token=3_000,  # for SmolLM2-135M
    free_tokens=6,
    max_decode_batch=128,
    max_sampled_batch=32,
    max_decode_context=2**15,
    max_decode_bytes=(0, 0),
    min_trimmed_context=None,
    max_cache_tokens=2**16,
    max_region_layers=1,  # A replay costs next to nothing, and a larger trace takes longer.
    fine_buckets=True,
    skips_padded_blocks=True,
    steps_per_timing=1,
)


def min_cache_blocks(max_model_len: int, block_size: int) -> int:
    """One whole sequence and the null block. No look-ahead reaches beyond `max_model_len`."""
    return cdiv(max_model_len, block_size) + 1


def cdiv(size: int, unit: int) -> int:
    """Divide and round up. vLLM has this too, but takes seconds to import."""
    return -(-size // unit)
