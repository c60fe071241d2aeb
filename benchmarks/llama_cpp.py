"""The CPU device against llama.cpp, on one request at a time, in interleaved rounds.

    micromamba create -p llama -c conda-forge 'llama.cpp=*=cpu*' && pip install gguf
    PATH=llama/bin:$PATH python benchmarks/llama_cpp.py mt_bench.jsonl [--every 8] [...]

The target must be a Llama with SmolLM2's tokenizer. llama.cpp has its defaults, among them a KV
cache in float16, and as many threads as PyTorch. Its speeds are those that its server reports,
which leave out HTTP. Ours are timed around vLLM's engine, scheduler and detokenizer included.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import gguf
import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.tools.bench.args import BenchArgs
from hpu_specdec.tools.bench.backends import Turn, VllmBackend
from hpu_specdec.tools.bench.prompts import load_prompts
from hpu_specdec.tools.server import free_port

MAX_TOKENS, PREFILL, MAX_LEN = 128, 512, 768


class Timed(NamedTuple):
    tokens: list[int]
    prefill_seconds: float  # until the first token
    decode_seconds: float  # from then on


def write_gguf(target: str, path: Path, kind: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = AutoTokenizer.from_pretrained(target)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # Its RoPE turns neighbours, and not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        stored = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(path: Path) -> Iterator[httpx.Client]:
    port = free_port()
    options = {"host": "127.0.0.1", "port": port, "model": path, "ctx-size": MAX_LEN}
    options |= {"threads": torch.get_num_threads(), "parallel": 1, "cache-ram": 0}
    command = ["llama-server", *(str(x) for k, v in options.items() for x in (f"--{k}", v))]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600
        ) as http:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.2)
            else:
                raise SystemExit(f"This stopped: {' '.join(command)}")
            yield http
    finally:
        server.terminate()
        server.wait()


def ask(side: httpx.Client | VllmBackend, prompt: list[int], max_tokens: int) -> Timed:
    if isinstance(side, VllmBackend):
        side.max_tokens = max_tokens
        [answer] = side.answer([[Turn(prompt)]], seed=0)
        first, last = answer.arrivals[0], answer.arrivals[-1]
        return Timed(answer.tokens, first - answer.began, last - first)
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "samplers": ["top_k"]}
    body |= {"top_k": 1, "cache_prompt": False, "return_tokens": True}
    reply = side.post("/completion", json=body).raise_for_status().json()
    times = reply["timings"]
    return Timed(reply["tokens"], times["prompt_ms"] / 1000, times["predicted_ms"] / 1000)


def in_turns(sides: dict, prompts: list[list[int]], max_tokens: int) -> dict[str, list[Timed]]:
    names, found = list(sides), {name: [] for name in sides}
    for number, prompt in enumerate(prompts):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            found[name].append(ask(sides[name], prompt, max_tokens))
            time.sleep(0.1)  # Its threads spin for a while.
    return found


Work = list[tuple[int, float]]  # the tokens and the seconds of each round


def speed(work: Work) -> float:
    return sum(tokens for tokens, _ in work) / sum(seconds for _, seconds in work)


def ratio(ours: Work, theirs: Work) -> str:
    each = [speed([a]) / speed([b]) for a, b in zip(ours, theirs, strict=True) if a[0] and b[0]]
    return f"{speed(ours) / speed(theirs):.2f}x ({min(each):.2f} to {max(each):.2f})"


def main(options: argparse.Namespace, stack: ExitStack) -> None:
    folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    for kind in options.kinds:
        write_gguf(options.target, folder / kind, kind)
        sides[f"llama.cpp {kind}"] = stack.enter_context(llama_server(folder / kind))
    args = BenchArgs(options.target, options.head, [], "", [1], folder, dtype="float32")
    for name in ("plain", *options.compare):
        sides[name] = VllmBackend(args, name, MAX_LEN)

    prompts = AutoTokenizer.from_pretrained(options.target).apply_chat_template(
        load_prompts(options.prompts)[:: options.every],
        add_generation_prompt=True,
        return_dict=False,
    )
    in_turns(sides, prompts[:1], 8)  # This keeps first-use costs out of the timing.
    answers = in_turns(sides, prompts, MAX_TOKENS)
    long = [
        random.Random(n).choices(range(100, 10_000), k=PREFILL) for n in range(options.prefills)
    ]
    prefills = in_turns(sides, long, 1)

    decode = {n: [(len(t.tokens) - 1, t.decode_seconds) for t in a] for n, a in answers.items()}
    whole = {n: [(len(t.tokens), sum(t[1:])) for t in a] for n, a in answers.items()}
    prefill = {n: [(PREFILL, t.prefill_seconds) for t in a] for n, a in prefills.items()}
    peer = next(iter(sides))
    print(
        f"\n| | Decoding, tokens/s | Against {peer} | With prefill, against its decoding ", end=""
    )
    print("| With prefill, against plain | Prefill, tokens/s | Against it | Answers as plain's |")
    print("|---" * 8 + "|")
    for name in sides:
        same = sum(
            a.tokens == b.tokens for a, b in zip(answers[name], answers["plain"], strict=True)
        )
        cells = [name, f"{speed(decode[name]):.1f}", ratio(decode[name], decode[peer])]
        cells += ratio(whole[name], decode[peer]), ratio(whole[name], whole["plain"])
        if long:
            cells += f"{speed(prefill[name]):.0f}", ratio(prefill[name], prefill[peer])
        print("|", " | ".join(cells + [""] * (7 - len(cells))), f"| {same} of {len(prompts)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts")
    parser.add_argument("--every", type=int, default=8)
    parser.add_argument("--target", default=DEMO_TARGET)
    parser.add_argument("--head", default=DEMO_HEAD)
    parser.add_argument("--compare", nargs="*", default=["eagle3:3"], help="as in bench")
    parser.add_argument("--kinds", nargs="+", default=["F32", "F16", "Q8_0"], help="of weights")
    parser.add_argument("--prefills", type=int, default=5, help=f"rounds of {PREFILL} tokens")
    with ExitStack() as stack:
        main(parser.parse_args(), stack)
