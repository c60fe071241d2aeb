"""Every batch that the scheduler can produce fits warmed shapes."""

from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import SamplingParams

from hpu_specdec.devices.cpu import CPUDevice
from hpu_specdec.runner.batches import Batcher, Row
from hpu_specdec.runner.buckets import decode_buckets, ladder, prefill_buckets
from hpu_specdec.runner.requests import Request

DEVICE, PARAMS = CPUDevice(), SamplingParams()


def test_ladder():
    assert ladder(1, 7, fine=False) == [1, 2, 4, 7]
    assert ladder(5, 32, fine=True) == [6, 8, 12, 16, 24, 32]
    assert ladder(16, 5, fine=True) == [5]


@settings(deadline=None, max_examples=200)
@given(
    max_len=st.sampled_from([2, 50, 500, 4096, 40_000]),
    block_size=st.sampled_from([8, 16, 128]),
    max_rows=st.sampled_from([1, 7, 100, 300]),
    max_tokens=st.sampled_from([5, 32, 2048]),
    width=st.integers(1, 9),
    dice=st.randoms(use_true_random=True),
)
def test_every_batch_fits(max_len, block_size, max_rows, max_tokens, width, dice):
    prefill = prefill_buckets(DEVICE.limits, max_tokens, max_len, block_size)
    decode = decode_buckets(DEVICE.limits, max_rows, width, max_len, block_size)
    batcher = Batcher(prefill, decode, block_size, DEVICE)
    request = Request("", PARAMS, seed=0, blocks=list(range(1, max_len // block_size + 2)))

    def row(most):
        end = dice.choice([1, max_len, dice.randint(1, max_len)])
        count = dice.randint(1, min(most, end))
        return Row(request, end - count, count)

    rows = [row(width) for _ in range(dice.choice([max_rows, dice.randint(1, max_rows)]))]
    batches = list(batcher.decodes(rows))
    assert [member for batch in batches for member in batch.members] == rows
    assert {batch.shape for batch in batches} <= set(decode.shapes)

    chunk = row(max_tokens)
    batches = list(batcher.prefills(chunk))
    covered = [n for batch in batches for r in batch.members for n in range(r.start, r.end)]
    assert covered == list(range(chunk.start, chunk.end))
    assert {batch.shape for batch in batches} <= set(prefill.shapes)


def test_shapes_grow_slowly_with_length():
    def count(max_len):
        limits = DEVICE.limits
        buckets = (
            prefill_buckets(limits, 2048, max_len, 32),
            decode_buckets(limits, 128, 4, max_len, 32),
        )
        return sum(len(kind.shapes) for kind in buckets)

    assert count(512) < count(8192) < count(131_072) < 3 * count(512)
