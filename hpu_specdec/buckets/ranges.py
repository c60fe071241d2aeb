"""The sizes that one dimension of a pass is rounded up to, by default or as an operator asks."""

from typing import NamedTuple

from hpu_specdec.config.environment import whole_number

MAX_SHAPES = 2000


class BucketRange(NamedTuple):
    """One of vllm-gaudi's `VLLM_<dimension>_BUCKET_{MIN,STEP,MAX}` ranges. Any may be unset."""

    least: int | None = None
    step: int | None = None
    most: int | None = None

    @classmethod
    def read(cls, *dimensions: str, least: int = 1) -> "BucketRange":
        """Read the range under the first of the dimension's names that has any variable set."""
        for dimension in dimensions:
            name = f"VLLM_{dimension}_BUCKET"
            low, high = (whole_number(f"{name}_{end}", least) for end in ("MIN", "MAX"))
            found = cls(low, whole_number(f"{name}_STEP", 1), high)
            if high is not None and (low or 0) > high:
                raise ValueError(f"{name}_MIN must not be above {name}_MAX.")
            if found.given:
                break
        return found

    @property
    def given(self) -> bool:
        return self != BucketRange()

    def sizes(self, low: int, high: int, fine: bool = False) -> list[int]:
        """List the sizes from MIN, or else `low`. The last is always `high`, so every pass fits.

        By default they are the powers of two, and if `fine` the midpoints too. With STEP they
        double until they reach it, and are then its multiples, up to MAX.
        """
        low = low if self.least is None else self.least
        sizes = {1 << power for power in range(high.bit_length())}
        sizes |= {size * 3 // 2 for size in sizes if fine}
        if self.step is not None:
            last = high if self.most is None else min(high, self.most)
            if last // self.step > MAX_SHAPES:
                raise ValueError(f"A bucket STEP of {self.step} gives over {MAX_SHAPES:,} sizes.")
            ramp = (low << power for power in range(self.step.bit_length()))
            sizes = {size for size in sizes if size > last}
            sizes |= {size for size in ramp if size < self.step}
            sizes |= set(range(self.step, last + 1, self.step))
        sizes |= {edge for edge in (self.least, self.most) if edge is not None}
        return [*sorted(size for size in sizes if low <= size < high), high]


class Ranges(NamedTuple):
    queries: BucketRange = BucketRange()
    contexts: BucketRange = BucketRange()
    batches: BucketRange = BucketRange()
    blocks: BucketRange = BucketRange()

    @classmethod
    def read(cls) -> "Ranges":
        read = BucketRange.read
        prefill = read("PROMPT_QUERY", "PROMPT_SEQ"), read("PROMPT_CTX", least=0)
        return cls(*prefill, read("DECODE_BS"), read("DECODE_BLOCK"))
