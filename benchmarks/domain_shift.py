"""A head that adapts to one narrow domain, against the same head frozen.

    python benchmarks/domain_shift.py FOLDER

The shipped head serves requests for SQL queries under `train --with-decode`. Then both heads answer
requests about other tables, which the run never saw.
"""

import os
import random
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import FIXED_K

TABLES = [
    *("orders", "customers", "products", "employees", "invoices", "flights", "students", "books"),
    *("songs", "patients", "hotels", "movies", "payments", "tickets", "cars", "teams", "courses"),
    *("recipes", "devices", "shipments", "accounts", "games", "stores", "articles", "events"),
    *("farms", "museums", "loans", "reviews", "projects"),
]
COLUMNS = ["price", "age", "rating", "salary", "weight", "score", "quantity", "duration", "balance"]
GROUPS = ["city", "country", "category", "status", "year", "region", "owner", "brand"]
TASKS = [
    "finds the average {column} of {table} for each {group}",
    "lists the {count} {table} with the highest {column}",
    "counts the {table} whose {column} is above {count}",
    "deletes the {table} that have no {group}",
    "raises the {column} of all {table} by {count} percent",
    "finds the {group} with the most {table}",
    "returns the total {column} of {table}, sorted by {group}",
    "finds {table} that share a {group} and a {column}",
]
ANSWER_TOKENS = 64


def questions(tables: list[str], count: int) -> list[str]:
    choose = random.Random(0).choice
    parts = {"table": tables, "column": COLUMNS, "group": GROUPS, "count": range(2, 50)}
    tasks = (choose(TASKS).format(**{k: choose(v) for k, v in parts.items()}) for _ in range(count))
    return list(dict.fromkeys(f"Write a SQL query that {task}." for task in tasks))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.txt").write_text("\n".join(questions(TABLES[:22], 200)))
    (folder / "run.yaml").write_text("{batch_tokens: 1024, sync_steps: 8, concurrency: 8}")
    command = [Path(sys.executable).with_name("hpu-specdec"), "train", DEMO_TARGET, "--with-decode"]
    command += ["--draft", DEMO_HEAD, "--output", folder / "head", "--config", folder / "run.yaml"]
    command += ["--prompts", folder / "prompts.txt", "--max-answer-tokens", str(ANSWER_TOKENS)]
    subprocess.run([*command, "--tokens", "9000"], check=True)

    llm = LLM(
        DEMO_TARGET,
        dtype="float32",
        max_model_len=256,
        max_num_seqs=8,
        enforce_eager=True,
        disable_log_stats=False,
        speculative_config={"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": 3},
        additional_config={"hpu_specdec": FIXED_K},
    )
    chats = [[{"role": "user", "content": text}] for text in questions(TABLES[22:], 32)]

    def counts() -> list[int]:
        found = {metric.name: metric for metric in llm.get_metrics()}
        return [found[f"vllm:spec_decode_num_{n}"].value for n in ("drafts", "accepted_tokens")]

    lengths = []
    for head in (DEMO_HEAD, str(folder / "head")):
        assert llm.collective_rpc("hpu_specdec_load_draft", args=(head,))[0]["loaded"]
        before = counts()
        llm.chat(chats, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS), use_tqdm=False)
        steps, accepted = (now - then for now, then in zip(counts(), before, strict=True))
        lengths.append(1 + accepted / steps)
    frozen, adapted = lengths
    print(f"Acceptance length: frozen {frozen:.2f}, adapted {adapted:.2f}, {adapted / frozen:.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
