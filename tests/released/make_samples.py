"""Write a small sample of every stored format, and some seeded answers, into an empty folder.

Run it on a release that adds a format or a version of one, and commit the new samples in a folder
beside `v1`. Earlier ones are never written again, since the tests exist to keep them readable.

    python -m tests.released.make_samples /srv/samples
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tests.fixtures  # noqa: F401  # It selects the CPU device.
from hpu_specdec import DEMO_TARGET
from hpu_specdec.cli import main
from tests.support.checkpoints.models import save_target
from tests.support.engine import Engine, prompt, speculation

SEEDED = [
    {"temperature": 1.0, "seed": 0},
    {"temperature": 0.7, "seed": -(2**63), "top_k": 5},
    {"temperature": 2.0, "seed": 2**64 - 1, "top_p": 0.8},
    {"temperature": 1.3, "seed": 7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
    {"temperature": 1.0, "seed": 2**40, "frequency_penalty": 0.5, "presence_penalty": 0.5},
]
COMMANDS = {
    "tune": "tune-buckets trace.jsonl --output buckets.json --max-graphs 9 --max-model-len 128"
    " --max-num-seqs 8",
    "bench": "bench target --dtype float32 --head offline --compare eagle3:2 --prompts prompts.txt"
    " --every 8 --max-tokens 8 --concurrency 1 --output .",
    "offline": "train target --output offline --prompts prompts.txt --max-answer-tokens 12"
    " --draft-vocab-size 90 --epochs 30 --learning-rate 0.03",
    "with_decode": "train --with-decode --config run.yaml --output with_decode",
    "dspark": "train target --method dspark --output dspark --prompts prompts.txt --draft-layers 1"
    " --draft-block-size 4 --max-answer-tokens 12 --draft-vocab-size 90 --epochs 30"
    " --learning-rate 0.03",
}
RUN = """target: target
prompts: prompts.txt
max_answer_tokens: 12
concurrency: 4
batch_tokens: 64
sync_steps: 8
epochs: 12
draft_vocab_size: 90
learning_rate: 0.03
engine: {max_model_len: 128, num_gpu_blocks_override: 32, enforce_eager: true}
"""


def run(name):
    assert main(COMMANDS[name].split()) == 0


def seeded_answers(engine, prompts):
    return [
        {
            "prompt": tokens,
            "options": options,
            "tokens": engine.run([tokens], 16, **options)[0].tokens,
        }
        for tokens, options in zip(prompts, SEEDED, strict=False)
    ]


def drafts(head, method="eagle3", **settings):
    options = {"enforce_eager": True, "additional_config": {"hpu_specdec": settings}}
    engine = Engine("target", speculation(head, 3, method), async_scheduling=False, **options)
    answers = engine.run([prompt(n) for n in (3, 9, 20, 40)], 12)
    engine.worker.shutdown()
    return [{"prompt": a.prompt, "tokens": a.tokens, "drafts": a.verifies} for a in answers]


def write_samples():
    os.environ["VLLM_SKIP_WARMUP"] = "true"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 4}
    save_target(Path("target"), **sizes)
    Path("prompts.txt").write_text("".join(f"w{n} w{2 * n}\n" for n in range(4, 28)))
    Path("run.yaml").write_text(RUN)
    run("offline")
    run("with_decode")
    run("dspark")

    real = Engine(DEMO_TARGET, enforce_eager=True)
    opening = real.llm.get_tokenizer().encode("The lighthouse keeper")
    expected = {
        "commands": COMMANDS,
        "seeded": seeded_answers(Engine("target", enforce_eager=True), map(prompt, range(3, 9))),
        "seeded_smollm": seeded_answers(real, [opening] * 4),
        "offline": drafts("offline", trace="trace.jsonl"),
        "with_decode": drafts("with_decode", spool="spool"),
        "dspark": drafts("dspark", "dspark"),
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    run("tune")
    run("bench")
    drafts("dspark", "dspark", trace="tree-trace.jsonl", tree_nodes=8)
    doctor = [sys.executable, "-c", "from hpu_specdec.cli import main; main()", "doctor", "--json"]
    subprocess.run([*doctor, "doctor.json"], env=os.environ | {"HPU_SPECDEC_DEVICE": "sim"})
    for pattern in ("**/*.png", "*.html", "**/*.log"):
        for path in Path().glob(pattern):
            path.unlink()
    shutil.rmtree("with_decode/decode/spool")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_samples()
