"""The memory of the widest pass at a real vocabulary, and what an engine leaves when it ends.

python -m benchmarks.memory
"""

import gc
import tempfile
from pathlib import Path

import psutil

import tests.fixtures  # noqa: F401  # It selects the CPU device.
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.engine import Engine, speculation

VOCAB_SIZE, REQUESTS, DRAFTS = 151_936, 256, 3


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def main(folder: Path) -> None:
    small = save_target(folder / "small")
    head = speculation(save_head(make_head(small, steps=0), folder / "head"), DRAFTS)
    after_each = []
    for _ in range(4):
        Engine(small, head, warm=True, max_num_seqs=4).llm.llm_engine.engine_core.shutdown()
        after_each.append(resident_megabytes())
    print(f"Each engine leaves {(after_each[-1] - after_each[0]) / 3:.0f} MB when it is shut down.")

    large = save_target(folder / "large", vocab_size=VOCAB_SIZE)
    head = save_head(make_head(small, steps=0, vocab_size=VOCAB_SIZE), folder / "large-head")
    before = resident_megabytes()
    sizes = {"max_num_seqs": REQUESTS, "max_model_len": 32, "num_gpu_blocks_override": None}
    engine = Engine(large, speculation(head, DRAFTS), warm=True, **sizes)
    rows, width, *_ = engine.runner.batcher.decode_buckets.largest
    working, logits = engine.stats["working_memory_bytes"], rows * width * VOCAB_SIZE * 4
    print(f"The widest pass takes {working / 1e9:.2f} GB, {working / logits:.1f} times its logits.")
    print(f"Once it is ready, that engine holds {resident_megabytes() - before:.0f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
