"""How many graphs a Gaudi would capture with the default buckets, counted on the simulator.

    python benchmarks/graphs.py MAX_MODEL_LEN

The counts depend on the engine's sizes alone, so a tiny model with random weights stands in.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(VLLM_TARGET_DEVICE="hpu", HPU_SPECDEC_DEVICE="sim", PT_HPU_LAZY_MODE="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

from vllm import LLM

from tests.support.models import make_head, save_head, save_target

if __name__ == "__main__":
    length = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 1, "max_position_embeddings": length}
        target = save_target(Path(folder, "target"), **sizes)
        head = make_head(target, steps=0, eagle_aux_hidden_state_layer_ids=[0, 1])
        head_folder = str(save_head(head, Path(folder, "head")))
        llm = LLM(
            str(target),
            speculative_config={
                "method": "eagle3",
                "model": head_folder,
                "num_speculative_tokens": 3,
            },
            max_num_seqs=128,
            max_num_batched_tokens=2048,
            num_gpu_blocks_override=1 + length // 128,
        )
    print(llm.collective_rpc("hpu_specdec_stats")[0]["graphs_by_family"])
