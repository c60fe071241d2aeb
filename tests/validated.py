"""Start each shape of model that vllm-gaudi 0.33 validates, on a simulated Gaudi 3.

    scripts/validated [NAME ...]

A model has its real sizes and no data. Of its ranks, the first runs alone. Warm-up takes a few
buckets through the simulator's rules, with lookup drafts: lone and batched prefills of 2,048
tokens, decodes of one request and of two, and every bucket of an image encoder that we serve.
DeepSeek-V3 is added, in block FP8 with its experts split and its own MTP head.
"""

import json
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

os.environ.update(HPU_SPECDEC_DEVICE="sim", HPU_SPECDEC_SIM_CHIP="gaudi3")
import tests.fixtures  # noqa: F401  # This comes first, for the environment that it sets.

# isort: split
import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig
from vllm import LLM
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from hpu_specdec.runner import worker
from tests.support.checkpoints.architectures import LOOKUP
from tests.support.checkpoints.fp8 import compressed
from tests.support.checkpoints.real_sizes import on_a_card_without_data, save_with_drafter
from tests.support.checkpoints.validated_models import SHAPES
from tests.support.checkpoints.vision import make_processor, special_ids, tokenizer
from tests.sweep import failure

GAUDI_3_BYTES = 128 * 2**30
LENGTH = 16384  # This is longer than Llama 4's chunks.


def as_the_first_of(ranks):
    """The other ranks exist only as a number, and every collective returns at once."""
    stack, new_group = ExitStack(), dist.new_group
    if ranks > 1:
        dist.init_process_group("fake", FakeStore(), rank=0, world_size=ranks)
        fake = patch.object(
            dist, "new_group", lambda members, **_: new_group(members, backend="fake")
        )
        stack.enter_context(fake)
        stack.enter_context(patch.object(MessageQueue, "create_from_process_group"))
        stack.enter_context(patch("vllm.distributed.parallel_state._node_count", lambda _: 1))
        stack.enter_context(patch.object(worker, "check_all_reduce"))
    return stack


def verdict(case):
    name, in_fp8 = case
    config, ranks = SHAPES[name].config, SHAPES[name].ranks
    config = ({"quantization_config": compressed("channel", True)} if in_fp8 else {}) | config
    is_deepseek = name == "DeepSeek-V3"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        if most_pixels := SHAPES[name].most_pixels:
            config = config | special_ids(name)
        Path(folder, "config.json").write_text(json.dumps(config))
        if most_pixels:
            make_processor(AutoConfig.from_pretrained(folder), most_pixels)[0].save_pretrained(
                folder
            )
        else:  # DeepSeek-OCR looks up its token for images as it is built.
            tokenizer(["<image>"]).save_pretrained(folder)
        drafter = save_with_drafter(name, Path(folder)) if is_deepseek else dict(LOOKUP)
        on_a_card_without_data(monkeypatch, GAUDI_3_BYTES)
        for bucket, size in {"PROMPT_QUERY": 2048, "PROMPT_CTX": 128, "DECODE_BLOCK": 128}.items():
            monkeypatch.setenv(f"VLLM_{bucket}_BUCKET_MIN", str(size))
        monkeypatch.setenv("VLLM_DECODE_BS_BUCKET_MAX", "2")
        text = config.get("text_config") or config.get("language_config", config)
        try:
            with as_the_first_of(ranks):
                LLM(
                    folder,
                    speculative_config=drafter,
                    enable_expert_parallel=is_deepseek,
                    tensor_parallel_size=ranks,
                    distributed_executor_backend="uni",
                    kv_cache_dtype="fp8" if in_fp8 else "auto",
                    max_model_len=min(LENGTH, text.get("max_position_embeddings", LENGTH)),
                    max_num_seqs=2,
                    max_num_batched_tokens=2048,
                    load_format="no_data",
                    language_model_only=not most_pixels,
                    use_tqdm_on_load=False,
                )
        except Exception as error:
            print(name, traceback.format_exc(-6), file=sys.stderr)
            return failure(error)
    return "Starts"


def main(names):
    logging.disable(logging.CRITICAL)
    cases = [(name, False) for name in names if SHAPES[name].models or not SHAPES[name].in_fp8]
    cases += [(name, True) for name in names if SHAPES[name].in_fp8]
    started, listed = {False: 0, True: 0}, {False: 0, True: 0}
    print("| Shape | Weights | Ranks | Models | Result |\n|---|---|---|---|---|", flush=True)
    with multiprocessing.get_context("fork").Pool(
        len(os.sched_getaffinity(0)), maxtasksperchild=1
    ) as pool:
        for (name, in_fp8), found in zip(cases, pool.imap(verdict, cases), strict=True):
            count = SHAPES[name].in_fp8 if in_fp8 else SHAPES[name].models
            listed[in_fp8] += count
            started[in_fp8] += count * (found == "Starts")
            weights = "FP8" if in_fp8 else "as published"
            print(f"| {name} | {weights} | {SHAPES[name].ranks} | {count} | {found} |", flush=True)
    print(f"\n{sum(started.values())} of {sum(listed.values())} pairs start.")
    print(f"In FP8, {started[True]} of {listed[True]} do.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SHAPES))
