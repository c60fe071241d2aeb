"""The sizes that suit a Gaudi. Every shape is a compilation, and small ones leave it idle."""

from hpu_specdec.devices.base import Limits

LIMITS = Limits(
    block_size=128,
    min_context=1024,
    min_prefill_tokens=128,
    max_prefill_tokens=2048,
    max_decode_rows=256,
    max_decode_context=2**19,
    max_cache_tokens=2**24,  # Keeps the rows of a cache within int32.
    fine_buckets=False,
)
