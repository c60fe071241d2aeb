"""The engine of a training run: a process that answers prompts, and so fills the spool."""

import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from typing_extensions import TypedDict
from vllm import LLM, SamplingParams
from vllm.utils.system_utils import set_env_var

from hpu_specdec.compat.shutdown import end_with_parent
from hpu_specdec.config.jsonfiles import FORMAT_VERSION, read_versioned
from hpu_specdec.config.settings import CAPTURE
from hpu_specdec.config.textfiles import write_text
from hpu_specdec.online.spool import bytes_in, request_id_of, waiting
from hpu_specdec.training.config import TrainConfig
from hpu_specdec.training.data.samples import read_sample
from hpu_specdec.training.data.tokenizing import encode, prompt_limit, user_turn_opening
from hpu_specdec.training.prompts import Conversation, digest
from hpu_specdec.training.stepping import flush_ends, submit

_INVENTED_TOKENS = 64
_CHECK_SECONDS = 2.0
_STATS = ("captures_after_warmup", "swaps", "swaps_refused", "samples_dropped")


class Workload(NamedTuple):
    prompts: list[Conversation] | None  # With None, the target invents them.
    answered: set[int]  # the numbers of the prompts to skip
    tokens: int  # No further prompt is begun once the new answers have this many tokens.


class _Progress(TypedDict):
    """What the engine of a run with decode keeps in `engine.json`."""

    source: str  # a hash of the prompts and the seed
    next: int  # The prompts with lower numbers have been answered, except for those in `open`.
    open: list[int]
    figures: dict[str, int]


def read_progress(config: TrainConfig) -> dict[str, Any]:
    return read_versioned(config.work / "engine.json", _Progress)


def answered_prompts(config: TrainConfig, prompts: list[Conversation] | None) -> set[int]:
    """For a run with decode, whose pool forgets. Other prompts begin from their first."""
    if (progress := read_progress(config)).get("source") != digest([prompts, config.seed]):
        return set()
    return set(range(progress["next"])) - set(progress["open"])


def fill_pool(
    config: TrainConfig, engine_args: dict[str, Any], prompts: list[Conversation] | None
) -> None:
    """Add answers to an offline run's pool until it has enough tokens, or the prompts run out."""

    def take_answers() -> int:
        # Named by its prompt, a sample has the same place in the pool however the run was broken.
        names = {path: pool_name(int(request_id_of(path))) for path in waiting(config.inbox)}
        return sum(read_sample(p.replace(config.pool / n)).answer_length for p, n in names.items())

    config.pool.mkdir(0o700, exist_ok=True)
    take_answers()
    answered = {int(path.stem) for path in waiting(config.pool)}
    have = sum(read_sample(path).answer_length for path in waiting(config.pool))
    if (missing := (config.goal or 0) - have) <= 0 or (prompts and len(answered) == len(prompts)):
        return
    if not prompts:  # Every answer that is begun is finished, so a short run begins only a few.
        concurrency = min(config.concurrency, 8 + missing // (2 * config.max_answer_tokens))
        config = config.model_copy(update={"concurrency": concurrency})
        engine_args = engine_args | {"max_num_seqs": concurrency}
    with (
        running_engine(config, engine_args, Workload(prompts, answered, missing)) as finished,
        tqdm(desc="Starting the engine", total=config.goal, initial=have, unit="token") as bar,
    ):
        while not finished():
            if tokens := take_answers():
                bar.set_description("Answering")
                bar.update(tokens)
            time.sleep(0.5)
        bar.update(take_answers())


def pool_name(prompt_number: int) -> str:
    return f"{prompt_number:010}.safetensors"


@contextmanager
def running_engine(
    config: TrainConfig, engine_args: dict[str, Any], workload: Workload
) -> Iterator[Callable[[], bool]]:
    """Start the process, and yield a function that says whether it has finished."""
    process = multiprocessing.get_context("spawn").Process(
        target=_main, args=(config, engine_args, workload), name="EngineCore_train"
    )

    def finished() -> bool:
        if status := process.exitcode:
            log = config.work / "engine.log"
            tail = log.read_text(errors="replace").splitlines()[-12:] if log.exists() else []
            raise ChildProcessError(
                f"the engine stopped with status {status}. Run the same command to go on. "
                + "\n".join([f"{log} ends:", *tail])
            )
        return status == 0

    threads, policy = torch.get_num_threads(), os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
    with ExitStack() as environment:
        if config.with_decode:  # The two processes share the cores. OpenMP reads these at start.
            environment.enter_context(set_env_var("OMP_NUM_THREADS", str(threads - threads // 2)))
            environment.enter_context(set_env_var("OMP_WAIT_POLICY", policy))
        process.start()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        yield finished
    finally:
        process.terminate()
        process.join()
        torch.set_num_threads(threads)


# What follows runs in the engine's process.


def _main(config: TrainConfig, engine_args: dict[str, Any], workload: Workload) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer ends this process.
    end_with_parent()
    with (config.work / "engine.log").open("w") as log:
        os.fchmod(log.fileno(), 0o600)
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.pop("HLS_MODULE_ID", None)  # It names the trainer's card.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(**engine_args)
    try:
        answer_prompts(config, llm, workload)
    finally:
        llm.llm_engine.engine_core.shutdown()


def answer_prompts(config: TrainConfig, llm: LLM, workload: Workload) -> None:
    """Request `n` answers prompt `n`. Request `~n`, which is negative, first invents it."""
    (prompts, answered, tokens), engine = workload, llm.llm_engine
    tokenizer, source = llm.get_tokenizer(), digest([prompts, config.seed])

    def add_request(number: int, ids: list[int], **sampling: Any) -> None:
        seed = (config.seed << 32) + number % 2**32
        submit(llm, number, ids, SamplingParams(seed=seed, **sampling))

    def answer(number: int, prompt: Conversation) -> None:
        ids = encode(tokenizer, prompt)[-prompt_limit(engine.model_config.max_model_len) :]
        sampling = {"temperature": config.temperature, "max_tokens": config.max_answer_tokens}
        add_request(number, ids, detokenize=False, **sampling)

    numbers = (n for n in (range(len(prompts)) if prompts else count()) if n not in answered)
    checked_at, crowded = 0.0, False
    while True:
        if time.monotonic() - checked_at > _CHECK_SECONDS:
            _save_progress(config, llm, source, answered)
            checked_at = time.monotonic()
            # Here, unlike on a server, an answer that the spool drops is wasted.
            crowded = bytes_in(waiting(config.inbox)) > (config.spool_mb << 20) // 4
        room = config.concurrency - engine.get_num_unfinished_requests()
        for number in islice(numbers, room if tokens > 0 and not crowded else 0):
            if prompts:
                answer(number, prompts[number])
            else:
                opening = user_turn_opening(tokenizer)
                add_request(~number, opening, max_tokens=_INVENTED_TOKENS, extra_args={CAPTURE: 0})
        if not engine.has_unfinished_requests():
            if not crowded:
                break
            time.sleep(_CHECK_SECONDS)
        outputs: list[Any] = engine.step()
        for output in (output for output in outputs if output.finished):
            number, completion = int(output.request_id), output.outputs[0]
            if number < 0:
                answer(~number, [{"role": "user", "content": completion.text.strip()}])
            else:
                answered.add(number)
                tokens -= len(completion.token_ids)
    flush_ends(llm)
    llm.collective_rpc(lambda worker: worker.recorder and worker.recorder.writer.flush())
    _save_progress(config, llm, source, answered)


def _save_progress(config: TrainConfig, llm: LLM, source: str, answered: set[int]) -> None:
    """If answers are being lost, stop without saving, so that the next run repeats them."""
    stats = llm.collective_rpc("hpu_specdec_stats")[0]
    if stats["samples_dropped"] > (stats["samples_written"] if config.with_decode else 0):
        raise SystemExit("Answers are being dropped; free the disk, or with decode raise spool_mb.")
    if not config.with_decode:  # An offline run knows its progress from its samples.
        return
    end = max(answered, default=-1) + 1
    unanswered, figures = sorted(set(range(end)) - answered), {key: stats[key] for key in _STATS}
    progress = _Progress(source=source, next=end, open=unanswered, figures=figures)
    text = json.dumps({"version": FORMAT_VERSION, **progress})
    write_text(config.work / "engine.json", text, private=True)
