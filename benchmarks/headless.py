"""What drafts without a head give, in tokens a step, at a fixed k and in float32.

    python benchmarks/headless.py repeat | prediction | schema | edits
    python benchmarks/headless.py chat mt_bench.jsonl    # in trees, and beside the head
    python benchmarks/headless.py full                   # a search of an empty and a full history

The prompts that are written here are model-written. `payoff.py headless` measures time.
"""

import os
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["VLLM_SKIP_WARMUP"] = "1"

import itertools

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import PREDICTION
from hpu_specdec.scheduler import policy
from hpu_specdec.tools.bench.prompts import BUILT_IN
from hpu_specdec.tools.bench.replay import load_conversations
from hpu_specdec.training.prompts import read_prompts
from hpu_specdec.training.stepping import flush_ends

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHATS = [[{"role": "user", "content": question}] for question in BUILT_IN["chat"]]
policy.STEPS_BETWEEN_PLAIN_STEPS = 2**30, 2**30  # They serve only to measure the speed-up.


class Engine:
    def __init__(self, k: int, target: str = DEMO_TARGET, head: bool = False, **settings) -> None:
        drafter = {"method": "eagle3", "model": DEMO_HEAD} if head else {"method": "ngram_gpu"}
        self.llm = LLM(
            target,
            dtype="float32",
            max_model_len=2048,
            max_num_seqs=1,
            num_gpu_blocks_override=80,
            speculative_config=drafter | {"num_speculative_tokens": k},
            additional_config={"hpu_specdec": {"adaptive": False} | settings},
            use_tqdm_on_load=False,
        )
        self.core = self.llm.llm_engine.engine_core
        self.core._finalizer.detach()  # It would end the process group, which later engines need.
        [self.worker] = self.llm.collective_rpc(lambda worker: worker)
        self.bursts, self.sources = list[int](), Counter[str]()

    def ask(self, chat: list[dict], salt: str | None = None, **options) -> str:
        tokenizer, engine = self.llm.get_tokenizer(), self.llm.llm_engine
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        [prompt] = self.llm.renderer.render_cmpl([{"prompt_token_ids": ids, "cache_salt": salt}])
        params = SamplingParams(**{"temperature": 0, "max_tokens": 128} | options)
        engine.add_request("0", prompt, params)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += [(len(o.outputs[0].token_ids), o.outputs[0].text) for o in engine.step()]
        flush_ends(self.llm)
        self.bursts += [now[0] - last[0] for last, now in itertools.pairwise(outputs)]
        return outputs[-1][1]

    def report(self, title: str | None = None) -> None:
        """Print the decodes since the last call. An answer's last counts, though it may be cut."""
        metrics = self.worker.hpu_specdec_take_metrics()
        sources = {key[1]: n for key, n in metrics if key[0] == "accepted_drafts_by_source" and n}
        if title:
            print(
                f"| {title} | {sum(self.bursts) / len(self.bursts):.2f} | {sources} |", flush=True
            )
        self.bursts = []


def repeat() -> None:
    for history, salts in [("salt", "aab"), ("off", "aa")]:
        engine = Engine(16, history=history)
        for salt in salts:
            for chat in CHATS:
                engine.ask(chat, salt)
            engine.report(f"history {history}, salt {salt}")


def prediction() -> None:
    """Three words of each answer are changed."""
    engine, dice = Engine(16), random.Random(0)
    answers = [engine.ask(chat) for chat in CHATS]
    engine.report("No prediction")
    for chat, answer in zip(CHATS, answers, strict=True):
        words = re.split(r"(\w+)", answer)
        for index in dice.sample(range(1, len(words), 2), 3):
            words[index] = dice.choice(["marmalade", "two words", ""])
        assert engine.ask(chat, extra_args={PREDICTION: "".join(words)}) == answer
    engine.report("A prediction that differs in three words")


def schema() -> None:
    first = load_conversations("agent")[2][0]
    days = first.schema["properties"]["weekday"]["enum"]
    places = [
        "Fig Tree",
        "Corner House",
        "Lantern",
        "Red Kite",
        "Anchor",
        "Olive Grove",
        "Mill Race",
    ]
    cities = [
        "Leeds",
        "Perth",
        "Exeter",
        "Derby",
        "Hull",
        "Truro",
        "Ely",
        "Stirling",
        "Ripon",
        "Wells",
        "Luton",
    ]
    for history in ("off", "all"):
        engine = Engine(16, LARGER, history=history)
        for user in range(15):
            text = (
                f"A table for {2 + user % 9} at The {places[user % 7]} in {cities[user % 11]}, "
                f"{days[3 * user % 7]} at {12 + user % 10}:{15 * (user % 4):02}, "
                f"{'outside' if user % 3 else 'indoors'}."
            )
            chat = [first.messages[0], {"role": "user", "content": text}]
            engine.ask(chat, structured_outputs=StructuredOutputsParams(json=first.schema))
            if user == 4:
                engine.report()
        engine.report(f"Users 6 to 15, history {history}")


def edits() -> None:
    """Each conversation goes on from the model's own answers."""
    for k in (16, 32, 64):
        engine, thirds = Engine(k, LARGER), []
        for *_, last in load_conversations("agent")[::3]:
            chat = last.messages[:1]
            for message in last.messages[1::2]:
                engine.report()
                answer = engine.ask([*chat, message], max_tokens=256)
                chat += [message, {"role": "assistant", "content": answer}]
            thirds += engine.bursts
        engine.bursts = thirds
        engine.report(f"The third edit, k = {k}")


def chat(path: str) -> None:
    questions = read_prompts(Path(path))
    for title, k, options, seeds in [
        ("Lookup", 15, {}, 3),
        ("History in 16 nodes", 15, {"history": "all", "tree_nodes": 16}, 3),
        ("The head with lookup", 4, {"head": True}, 1),
        ("The same with history", 4, {"head": True, "history": "all"}, 1),
    ]:
        engine = Engine(k, **options)
        for seed in range(seeds):
            engine.llm.reset_prefix_cache()
            shuffled = random.Random(seed).sample(questions, len(questions))
            for question in shuffled[:40] if "history" in options else ():
                engine.ask(question)
            engine.report()
            for question in shuffled[40:]:
                engine.ask(question)
            engine.report(f"{title}, order {seed}")


def full() -> None:
    engines = {"empty": Engine(16, history="all"), "full": Engine(16, history="all")}
    history, runner = (
        engines["full"].core.engine_core.scheduler.history,
        engines["full"].worker.runner,
    )
    engines["full"].ask(CHATS[0])
    [tag] = history._groups.values()
    with torch.inference_mode():
        for _ in range(1100):  # Common tokens have low ids, so every search finds candidates.
            history.corpus.add((49152 ** torch.rand(1000)).int().tolist(), tag, 2)
            runner.write_corpus(torch.tensor(history.corpus.take_cells()))
    times = {name: [] for name in engines}
    for question in CHATS:
        for name, engine in engines.items():
            engine.report()
            began = time.perf_counter()
            engine.ask(question, extra_args={"hpu_specdec_capture": 0}, max_tokens=48)
            times[name].append((time.perf_counter() - began) / len(engine.bursts))
    ratios = [own / empty for empty, own in zip(*times.values(), strict=True)]
    print(f"A step with a full history takes {median(ratios):.3f}x that with an empty one.")


if __name__ == "__main__":
    every = repeat, prediction, schema, edits, chat, full
    {each.__name__: each for each in every}[sys.argv[1]](*sys.argv[2:])
