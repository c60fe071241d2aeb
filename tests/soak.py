"""Soak a live server with mixed requests, dropped streams, preemption and invalid requests.

Every greedy or seeded answer must equal its solo run. Afterwards nothing may be left over. With
adapters, each request takes one or the base model, and some load a copy of theirs while others run.
With a poison, a request that reads that token must end with an error, alone and among others.
With images, half of the requests are chats that show some of a few pictures.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import cycle
from pathlib import Path

import httpx
import psutil
import torch
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.tools.server import launch
from tests.support.checkpoints.vision import as_url, chat_about, data_url, picture
from tests.support.workloads import SCHEMA

CLIENTS, MAX_GROWTH = 12, 1.03
# Twelve blocks for eight requests of up to eight blocks each.
SIZES = "--dtype float32 --max-model-len 128 --block-size 16 --max-num-seqs 8"
SIZES += " --max-num-batched-tokens 48 --num-gpu-blocks-override 13"
SETTINGS = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_PLUGINS": "hpu_specdec"}
SETTINGS["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"

OPTIONS = [
    {"top_k": 5},
    {"top_p": 0.7},
    {"frequency_penalty": 1.0},
    {"presence_penalty": -0.5},
    {"repetition_penalty": 1.3},
    {"min_tokens": 2, "stop_token_ids": list(range(40, 60))},
    {"stop": ["e", "7"]},
    {"bad_words": ["th", "a"]},
    {"min_p": 0.2},
    {"logit_bias": {"50": 2}},
    {"logprobs": 3},
    {"cache_salt": "a"},
    {"prediction": {"type": "content", "content": "yes, perhaps the same"}},
    {"prompt_logprobs": 1},
    {"n": 2, "temperature": 0.9},
]
GRAMMARS = [{"json": SCHEMA}, {"regex": "[a-z0-9]{12}"}, {"choice": ["yes", "no", "perhaps"]}]
INVALID = [
    {"prompt": [10**9]},
    {"prompt": [-1]},
    {"prompt": []},
    {"prompt": [5] * 200},
    {"temperature": 100},
    {"temperature": 1, "top_p": 0},
    {"temperature": 1, "top_k": 2**70},
    {"temperature": 1, "min_p": 1.5},
    {"seed": 2**70},
    {"prediction": "text"},
    {"logit_bias": {"-5": 1}},
    {"logprobs": 10**4},
    {"repetition_penalty": 1e300},
    {"bad_words": [" "]},
    {"bad_words": [f"word{n}" for n in range(5000)]},
    {"stop_token_ids": [2**70]},
    {"allowed_token_ids": [10**9]},
    {"structured_outputs": {"regex": "("}},
    {"messages": chat_about("yes", data_url(b"no image"))},
]


def save_poisoned(target, token, folder):
    """Copy the target, with NaN as that token's embedding. Its logit stays as it was."""
    if not Path(target).is_dir():
        target = snapshot_download(target, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(target, folder, dirs_exist_ok=True)
    weights, config = (Path(folder, name) for name in ("model.safetensors", "config.json"))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    tensors["model.embed_tokens.weight"][token] = torch.nan
    save_file(tensors, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    return str(folder)


def valid_request(dice, poison, pictures=()):
    stem = random.Random(dice.randrange(4)).choices(range(5, 95), k=80)
    body = {
        "prompt": stem[: dice.randint(1, 80)],
        "max_tokens": dice.randint(2, 40),
        "temperature": dice.choice([0, 0.7, 1]),
        "seed": dice.getrandbits(64) - 2**63,
    }
    if poison is not None and dice.random() < 0.1:
        body["prompt"][dice.randrange(len(body["prompt"]))] = poison
    for option in dice.sample(OPTIONS, dice.randrange(4)):
        body |= option
    if pictures and dice.random() < 0.5:
        words = "".join(chr(ord("a") + n % 26) for n in body.pop("prompt")[:20])
        body["messages"] = chat_about(words, *dice.choices(pictures, k=dice.randint(1, 2)))
        body |= {"logprobs": True, "top_logprobs": 3} if "logprobs" in body else {}
    extra = [{"structured_outputs": dice.choice(GRAMMARS)}, {"allowed_token_ids": stem[:9]}, {}, {}]
    return body | dice.choice(extra)


class Client:
    def __init__(self, server):
        self.http = httpx.Client(base_url=server.url, timeout=600, trust_env=False)
        self._server = psutil.Process(server.process.pid)

    def ask(self, body, stream=False, drop=False):
        """The status, and for each choice its tokens, its number of logprobs and its end."""
        body = body | {"stream": stream, "return_token_ids": True}
        route = "chat/completions" if "messages" in body else "completions"
        with self.http.stream("POST", f"/v1/{route}", json=body) as reply:
            if reply.status_code != 200:
                return reply.status_code, None
            choices = {}
            for line in reply.iter_lines():
                if drop:
                    return 200, None
                if line and line != "data: [DONE]":
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        return event["error"]["code"], None
                    for choice in event["choices"]:
                        tokens, scores, _ = choices.get(choice["index"], ([], 0, None))
                        logprobs = choice["logprobs"] or {}
                        scores += len(logprobs.get("tokens") or logprobs.get("content") or ())
                        tokens = tokens + (choice.get("token_ids") or [])
                        choices[choice["index"]] = tokens, scores, choice["finish_reason"]
        return 200, choices

    def load(self, name, path):
        return self.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path})

    @contextmanager
    def another_name(self, name, path):
        self.load(name, path).raise_for_status()
        yield {"model": name}
        self.http.post("/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()

    def memory(self):
        return sum(p.memory_info().rss for p in [self._server, *self._server.children(True)])

    def metrics(self):
        text = self.http.get("/metrics").text
        families = text_string_to_metric_families(text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def stats(self):
        reply = self.http.post("/collective_rpc", json={"method": "hpu_specdec_stats"})
        return reply.json()["results"][0]


def soak(server, count, seed=0, adapters=(), poison=None, images=False):
    """The figures, and what went wrong. Each adapter is named after its folder."""
    dice, client = random.Random(seed), Client(server)
    for path in adapters:
        client.load(path, path).raise_for_status()
    models = cycle([{}, *({"model": path} for path in adapters)])
    pictures = [as_url(picture(9 + 5 * n, 48 - 4 * n, n)) for n in range(9 * images)]
    pool = [
        valid_request(dice, poison, pictures) | next(models) for _ in range(max(20, count // 5))
    ]
    solo = [client.ask(body) for body in tqdm(pool, "Alone", disable=None)]
    may_end = [(200,)] + [(500,)] * (poison is not None)  # An answer may hold the poison too.
    faults = [
        f"alone, {body} gave {status}"
        for body, (status, _) in zip(pool, solo, strict=True)
        if (status,) not in ([(500,)] if poison in body.get("prompt", ()) else may_end)
    ]

    def send(number):
        own = random.Random(f"{seed}/{number}")
        index, stream = own.randrange(len(pool)), own.random() < 0.5
        kind = own.choices(["compared", "dropped", "unseeded", "invalid"], [6, 1.5, 1, 1.5])[0]
        body, expected = pool[index], [solo[index]] if kind == "compared" else may_end
        if kind == "invalid":
            body, expected = {"prompt": [5], "temperature": 0} | own.choice(INVALID), [(400,)]
        elif kind == "unseeded":
            body = body | {"seed": None, "temperature": 1}
        if kind != "invalid" and "prompt_logprobs" in body:  # vLLM does not stream those.
            kind, stream = kind.replace("dropped", "unseeded"), False
        is_copied = "model" in body and own.random() < 0.2
        naming = client.another_name(str(number), body["model"]) if is_copied else nullcontext({})
        with naming as name:
            found = client.ask(body | name, stream or kind == "dropped", kind == "dropped")
        if found not in expected and found[:1] not in expected:
            faults.append(f"{str(body)[:600]} gave {found}, not {expected}")
        return kind

    kinds, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for kind in tqdm(clients.map(send, range(count)), "Together", count, disable=None):
            kinds[kind] += 1
            if kinds.total() in (count // 4, count):
                memory.append(client.memory())
    # Behind this one, the engine has heard of every dropped stream.
    client.ask({"prompt": [5], "max_tokens": 60, "ignore_eos": True})

    metrics, stats = client.metrics(), client.stats()
    figures = {
        **kinds,
        "preemptions": metrics["vllm:num_preemptions_total"],
        "accepted drafts": metrics["vllm:spec_decode_num_accepted_tokens_total"],
        "memory at the end, against a quarter in": round(memory[1] / memory[0], 4),
    }
    if poison is not None:
        figures["not finite"] = metrics["hpu_specdec:requests_not_finite_total"]
    if adapters:
        figures["copies of adapters to the device"] = stats["lora_copies"]
    left_over = {
        "captures after ready": metrics["hpu_specdec:captures_after_warmup_total"],
        "share of blocks in use": metrics["vllm:kv_cache_usage_perc"],
        "slots in use": stats["slots_in_use"],
    }
    faults += [f"no {name}" for name, value in figures.items() if not value]
    faults += [f"{name}: {value}" for name, value in left_over.items() if value]
    faults += ["memory grew"] * (memory[1] > MAX_GROWTH * memory[0])
    return figures | left_over, faults


def server_arguments(head, method="eagle3", adapters=()):
    """There is room for all the adapters but one."""
    speculation = {"method": method, "num_speculative_tokens": 3}
    speculation |= {} if method == "ngram_gpu" else {"model": str(head)}
    lora = ["--enable-lora", f"--max-loras={max(len(adapters) - 1, 1)}"] if adapters else []
    return [*SIZES.split(), *lora, "--speculative-config", json.dumps(speculation)]


def main():
    parser = argparse.ArgumentParser(
        "scripts/soak", description=__doc__, epilog="Other arguments go to vllm serve."
    )
    parser.add_argument("--target", default=DEMO_TARGET)
    parser.add_argument("--head", default=DEMO_HEAD, help="for mtp, the target again")
    parser.add_argument("--method", default="eagle3")
    parser.add_argument("--adapters", nargs="+", default=(), metavar="FOLDER")
    parser.add_argument("--poison", type=int, metavar="TOKEN", help="whose embedding is NaN")
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options, rest = parser.parse_known_args()
    if options.requests < 40:
        parser.error("--requests must be at least 40")
    arguments = server_arguments(options.head, options.method, options.adapters) + rest
    target, poison = options.target, options.poison
    with tempfile.TemporaryDirectory() as folder:
        target = target if poison is None else save_poisoned(target, poison, folder)
        with launch(target, arguments, **SETTINGS) as server:
            server.wait_until(server.healthy)
            figures, faults = soak(
                server, options.requests, options.seed, options.adapters, poison, options.images
            )
    print(json.dumps(figures, indent=2), *faults, f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
