"""What capture costs SmolLM2-135M-Instruct, as throughput with it against throughput without.

    python benchmarks/capture.py

One engine answers the same prompts both ways, in turns. A turn ends when its files are written.
"""

import os
import tempfile
import time

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["VLLM_SKIP_WARMUP"] = "true"  # A first turn, which is not timed, captures the graphs.

from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.tools.bench.prompts import BUILT_IN
from hpu_specdec.training.stepping import flush_ends


def main(spool: str) -> None:
    llm = LLM(
        DEMO_TARGET,
        dtype="float32",
        max_model_len=512,
        max_num_seqs=8,
        enable_prefix_caching=False,
        speculative_config={"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": 3},
        additional_config={"hpu_specdec": FIXED_K | {"spool": spool}},
    )
    [worker] = llm.collective_rpc(lambda worker: worker)
    others = [each for each in worker.runner.observers if each is not worker.recorder]
    writer = worker.recorder.writer

    def seconds(questions: list[str], capturing: bool) -> float:
        worker.runner.observers = others + [worker.recorder] * capturing
        chats = [[{"role": "user", "content": question}] for question in questions]
        written, began = writer.written + capturing * len(chats), time.perf_counter()
        llm.chat(chats, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
        flush_ends(llm)
        while writer.written < written:
            time.sleep(0.0005)
        return time.perf_counter() - began

    print("| Concurrency | Seconds without | with | Throughput |\n|---|---|---|---|")
    for crowds in ([[question] for question in BUILT_IN["chat"]] * 2, [BUILT_IN["chat"]] * 6):
        seconds(crowds[0], True)
        totals = {False: 0.0, True: 0.0}
        for number, crowd in enumerate(crowds):
            for capturing in (False, True)[:: (-1) ** number]:
                totals[capturing] += seconds(crowd, capturing)
        without, with_it = totals.values()
        print(f"| {len(crowds[0])} | {without:.1f} | {with_it:.1f} | {without / with_it:.3f}x |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
