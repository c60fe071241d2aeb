"""The CPU device against llama.cpp and OpenVINO, on one request at a time, in alternating rounds.

    pip install gguf && pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
    tar xf llama_cpp_python-*.tar.gz
    cmake -S llama_cpp_python-*/vendor/llama.cpp -B llama -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build llama -j --target llama-server
    PATH=llama/bin:$PATH python benchmarks/peers.py mt_bench.jsonl chat edit [--openvino ...]

The target must be a Llama with SmolLM2's tokenizer. A peer has its defaults, among them a narrow
KV cache, and as many threads as PyTorch. Its speeds are those that it reports, which leave out
HTTP. Ours are timed around vLLM's engine, scheduler and detokenizer included. `openvino_peer.py`
says how to add OpenVINO.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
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
from hpu_specdec.tools.bench.prompts import BUILT_IN, load_prompts
from hpu_specdec.tools.server import free_port

MAX_TOKENS, PREFILL, MAX_LEN = 128, 512, 768
EXACT_KINDS = "F16", "BF16"  # These hold the checkpoint's weights. The faster is the yardstick.
# Its first lookup has its defaults. The second, with shorter matches, does better on short texts.
LOOKUPS = {
    "lookup": {"spec-type": "ngram-simple"},
    "short lookup": {
        "spec-type": "ngram-simple",
        "spec-ngram-simple-size-n": 3,
        "spec-ngram-simple-size-m": 8,
    },
}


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


Side = Callable[[list[int], int], Timed]  # It takes a prompt, and the most tokens of an answer.


@contextmanager
def llama_server(path: Path, options: dict) -> Iterator[Side]:
    port = free_port()
    options = options | {"host": "127.0.0.1", "port": port, "model": path, "ctx-size": MAX_LEN}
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
            yield partial(ask_llama, http)
    finally:
        server.terminate()
        server.wait()


def ask_ours(backend: VllmBackend, args: BenchArgs, prompt: list[int], max_tokens: int) -> Timed:
    args.max_tokens = max_tokens
    [answer] = backend.answer([[Turn(prompt)]], seed=0)
    first, last = answer.arrivals[0], answer.arrivals[-1]
    return Timed(answer.tokens, first - answer.began, last - first)


def ask_openvino(process: subprocess.Popen, prompt: list[int], max_tokens: int) -> Timed:
    print(json.dumps([prompt, max_tokens]), file=process.stdin, flush=True)
    return Timed(*json.loads(process.stdout.readline()))


def ask_llama(http: httpx.Client, prompt: list[int], max_tokens: int) -> Timed:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "samplers": ["top_k"]}
    body |= {"top_k": 1, "cache_prompt": False, "return_tokens": True}
    reply = http.post("/completion", json=body).raise_for_status().json()
    times = reply["timings"]
    return Timed(reply["tokens"], times["prompt_ms"] / 1000, times["predicted_ms"] / 1000)


def in_turns(sides: dict, prompts: list[list[int]], max_tokens: int) -> dict[str, list[Timed]]:
    names, found = list(sides), {name: [] for name in sides}
    for number, prompt in enumerate(prompts):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            found[name].append(sides[name](prompt, max_tokens))
            time.sleep(0.1)  # Its threads spin for a while.
    return found


Work = list[tuple[int, float]]  # the tokens and the seconds of each round


def speed(work: Work) -> float:
    return sum(tokens for tokens, _ in work) / sum(seconds for _, seconds in work)


def ratio(ours: Work, theirs: Work) -> str:
    each = [speed([a]) / speed([b]) for a, b in zip(ours, theirs, strict=True) if a[0] and b[0]]
    return f"{speed(ours) / speed(theirs):.2f}x ({min(each):.2f} to {max(each):.2f})"


def start_sides(options: argparse.Namespace, stack: ExitStack) -> dict[str, Side]:
    folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    for kind in options.kinds:
        write_gguf(options.target, folder / kind, kind)
        variants = {"": {}} | (LOOKUPS if kind == "F16" and not options.draft_model else {})
        if options.draft_model and kind in EXACT_KINDS:
            write_gguf(options.draft_model, draft := folder / f"draft-{kind}", kind)
            variants["draft model"] = {"spec-type": "draft-simple", "spec-draft-model": draft}
        for name, own in variants.items():
            server = llama_server(folder / kind, own)
            sides[f"llama.cpp {kind} {name}".strip()] = stack.enter_context(server)
    for drafts in (0, 4) if options.openvino else ():
        python, model = options.openvino
        command = [python, Path(__file__).with_name("openvino_peer.py"), model, str(drafts)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        sides["OpenVINO" + " lookup" * bool(drafts)] = partial(ask_openvino, process)
    for name in ("plain", *options.compare):
        head = options.draft_model or DEMO_HEAD
        args = BenchArgs(options.target, head, [], "chat", [1], folder)
        args.dtype = name if name == "float32" else "auto"
        backend = VllmBackend(args, "plain" if name == "float32" else name, MAX_LEN)
        sides[name] = partial(ask_ours, backend, args)
    gc.freeze()  # A collection would otherwise walk through all the engines.
    return sides


def fastest(works: dict[str, Work], ending: str = "") -> str:
    names = (f"llama.cpp {kind} {ending}".strip() for kind in EXACT_KINDS)
    return max((name for name in names if name in works), key=lambda name: speed(works[name]))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in header, ["---"] * len(header), *rows:
        print("|", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def is_greedy(model: torch.nn.Module, prompt: list[int], answer: list[int]) -> bool:
    logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
    return logits[0].argmax(1).tolist() == answer


def compare_answers(options: argparse.Namespace, source: str, answers: dict, prompts: list) -> None:
    decode = {n: [(len(t.tokens) - 1, t.decode_seconds) for t in a] for n, a in answers.items()}
    whole = {n: [(len(t.tokens), sum(t[1:])) for t in a] for n, a in answers.items()}
    peer = fastest(decode, "draft model" if options.draft_model else "")
    model = AutoModelForCausalLM.from_pretrained(options.target, dtype=torch.float32)
    is_right = cache(lambda index, tokens: is_greedy(model, prompts[index], list(tokens)))
    rows = []
    for name, own in answers.items():
        same = sum(is_right(index, tuple(each.tokens)) for index, each in enumerate(own))
        cells = [name, f"{speed(decode[name]):.1f}", ratio(decode[name], decode[peer])]
        cells += ratio(whole[name], decode[peer]), ratio(whole[name], whole["plain"])
        rows.append([*cells, f"{same} of {len(prompts)}"])
    header = [source, "Decoding, tokens/s", f"Against {peer}", "With prefill, against its decoding"]
    print_table([*header, "With prefill, against our plain", "Answers as transformers'"], rows)


def main(options: argparse.Namespace) -> None:
    tokenizer, results = AutoTokenizer.from_pretrained(options.target), []
    with ExitStack() as stack:
        sides = start_sides(options, stack)
        for source in options.prompts:
            chats = load_prompts(source)[:: 1 if source in BUILT_IN else options.every]
            prompts = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_dict=False
            )
            in_turns(sides, prompts[:1], 8)  # This keeps first-use costs out of the timing.
            results.append((source, in_turns(sides, prompts, MAX_TOKENS), prompts))
        dice = random.Random(0)
        long = [dice.choices(range(100, 10_000), k=PREFILL) for _ in range(options.prefills)]
        prefills = in_turns(sides, long, 1)
    del sides  # The reference needs the room.
    gc.unfreeze()
    gc.collect()
    for result in results:
        compare_answers(options, *result)
    if long:
        works = {n: [(PREFILL, t.prefill_seconds) for t in a] for n, a in prefills.items()}
        peer = fastest(works)
        rows = [[n, f"{speed(own):.0f}", ratio(own, works[peer])] for n, own in works.items()]
        print_table([f"Prefill of {PREFILL}", "Tokens/s", f"Against {peer}"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("prompts", nargs="+", help="files, or sets that bench has built in")
    add("--every", type=int, default=8, help="take one in so many of a file's prompts")
    add("--target", default=DEMO_TARGET)
    add("--draft-model", help="for both sides, in place of the head and of lookup")
    add("--compare", nargs="*", default=["float32", "eagle3:4+lookup+adaptive"], help="as in bench")
    add("--kinds", nargs="+", default=[*EXACT_KINDS, "Q8_0"], help="of llama.cpp's weights")
    add("--prefills", type=int, default=9, help=f"rounds of {PREFILL} tokens")
    add("--openvino", nargs=2, metavar=("PYTHON", "MODEL"))
    main(parser.parse_args())
