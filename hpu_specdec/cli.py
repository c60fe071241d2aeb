"""The `hpu-specdec` command."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hpu_specdec import DEMO_TARGET
from hpu_specdec.config.limits import MAX_DRAFTS
from hpu_specdec.tools.bench.args import MAX_CONCURRENCY, BenchArgs
from hpu_specdec.tools.tuning.args import FORMATS, MAX_BLOCK_SIZE, TIME_UNITS, TuningArgs
from hpu_specdec.training.config import TrainConfig, read_train_config

_TAKE_VLLMS_FLAGS = ("train", "bench", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    known, unknown = parser.parse_known_args(argv)
    options = vars(known)
    if (command := options.pop("command")) not in _TAKE_VLLMS_FLAGS and unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    target_device = os.environ.get("VLLM_TARGET_DEVICE")
    os.environ["VLLM_TARGET_DEVICE"] = "hpu"
    if command != "doctor":  # Which reports on the plugins as `vllm serve` would find them.
        os.environ.setdefault("VLLM_PLUGINS", "hpu_specdec")
    # So that a polite kill cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Imported late, since vLLM takes seconds to load and picks its platform as it does.
        if command == "demo":
            from hpu_specdec.tools.demo import demo

            demo(**options)
        elif command == "bench":
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
            from hpu_specdec.tools.bench.run import bench
            from hpu_specdec.training.engine_args import parse_engine_args

            # Only vLLM's parser can tell the TARGET from the value of one of its own arguments.
            engine = parse_engine_args(unknown, "bench")
            bench(BenchArgs(engine.pop("target", DEMO_TARGET), engine=engine, **options))
        elif command == "tune-buckets":
            from hpu_specdec.tools.tuning.run import tune_buckets

            tune_buckets(**options)
        elif command == "compare":
            from hpu_specdec.tools.compare import compare

            return 0 if compare(**options) else 1
        elif command == "doctor":
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
            from hpu_specdec.tools.doctor.report import doctor

            return 0 if doctor(options["json_path"], unknown, target_device) else 1
        else:
            _train(options, unknown)
    except (ValueError, OSError, RecursionError) as error:
        from hpu_specdec.compat.server.mistakes import explain

        print(f"hpu-specdec {command}: {explain(error)}", file=sys.stderr)
        return 2 if command == "compare" else 1  # There, 1 means a real difference.
    except KeyboardInterrupt:
        hint = " Run the same command to go on." if command == "train" else ""
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return 130
    return 0


def _train(options: dict[str, Any], words: list[str]) -> None:
    """`words` are the TARGET and vLLM's arguments."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if len(words) == 1 and not words[0].startswith("-"):
        options["target"] = words[0]
    elif words:
        from hpu_specdec.training.engine_args import parse_engine_args

        # Only vLLM's parser can tell the TARGET from the value of one of its own arguments.
        engine = options["engine"] = parse_engine_args(words, "train")
        options["target"] = engine.pop("target", None)
        options["concurrency"] = engine.pop("max_num_seqs", None)
    given = {name: value for name, value in options.items() if value is not None}
    config = read_train_config(given.pop("config", None), given)
    from hpu_specdec.training.run import train

    train(config)


def _within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            limit = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it when the text is no number.
    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hpu-specdec", description="Exact speculative decoding for vLLM on Intel Gaudi."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('hpu-specdec')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_options, meaning in [
        ("demo", _demo_options, "serve SmolLM2 with and without speculation, and compare"),
        ("doctor", _doctor_options, "check the installation and the device, or a deployment"),
        ("compare", _compare_options, "tell whether two servers differ by more than rounding"),
        ("bench", _bench_options, "compare configurations, in turns, over a sweep of concurrency"),
        ("tune-buckets", _tuning_options, "find the buckets that waste least on your traffic"),
        ("train", _train_options, "train a head on a target's own answers, or as it serves"),
    ]:
        add_options(commands.add_parser(name, help=meaning))
    return parser


def _doctor_options(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument(
        "--json", dest="json_path", type=Path, metavar="FILE", help="save all results here too"
    )
    doctor.usage = "%(prog)s [--json FILE] [MODEL [vllm serve's flags]]"
    doctor.epilog = "Given a MODEL, it reads no weights, and says whether that would be served."


def _compare_options(compare: argparse.ArgumentParser) -> None:
    add, option = compare.add_argument, partial(_add_option, compare)
    add("urls", metavar="URL", nargs=2, help="of a running server, such as http://localhost:8000")
    _prompt_options(compare)
    option("--tolerance", _within(float, 0), 0.5, "in log-probability; the mean may be half of it")


def _demo_options(demo: argparse.ArgumentParser) -> None:
    meaning = "ask this instead of the built-in questions; may be repeated"
    demo.add_argument("--prompt", dest="prompts", metavar="TEXT", action="append", help=meaning)
    _add_option(demo, "--max-tokens", _within(int, 1, 1024), 128, "the longest answer")


def _bench_options(bench: argparse.ArgumentParser) -> None:
    bench.usage = "%(prog)s [TARGET] [options]"
    bench.epilog = f"The default TARGET is {DEMO_TARGET}. Other options go to vLLM."
    add, option = bench.add_argument, partial(_add_option, bench)
    add("--head", help="the drafter, where one is needed (default: ours, for the default target)")
    names = "transformers[-lookup], or METHOD:K[+lookup][+adaptive][+history][+fp8][+treeN][@HEAD]"
    add("--compare", dest="configurations", nargs="+", metavar="NAME", help=names)
    _prompt_options(bench)
    add("--replay", help="whole conversations in place of --prompts: a file, or agent")
    add("--concurrency", nargs="+", type=_within(int, 1, MAX_CONCURRENCY), default=[1, 4])
    option("--output", Path, "bench", "a folder")
    add("--rounds", type=_within(int, 1), help="at each concurrency (default: to use each prompt)")
    option("--peer-every", _within(int, 1), 1, "run the slow transformers in every nth round")
    option("--temperature", _within(float, 0, 2), 0.0, "of the answers")
    add("--draft-sample-method", choices=["greedy", "probabilistic"], default="greedy")
    add("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    add("--one-at-a-time", action="store_true", help="hold one configuration, and not all at once")


def _prompt_options(parser: argparse.ArgumentParser) -> None:
    _add_option(parser, "--prompts", str, "chat", "a file, or chat or edit")
    _add_option(parser, "--every", _within(int, 1), 1, "take every nth prompt")
    _add_option(parser, "--max-tokens", _within(int, 1), 128, "the longest answer")


def _tuning_options(tune: argparse.ArgumentParser) -> None:
    add = tune.add_argument
    add("source", metavar="TRACE", type=Path, help="a shape trace, or a log of requests")
    _add_option(tune, "--output", Path, "buckets.json", "the bucket file")
    add("--report", type=Path, help="the HTML page (default: the output, ending in .html)")
    add("--format", choices=FORMATS, help="of the output")
    add("--time-unit", choices=TIME_UNITS, help="of a log's times (default: as the log suggests)")
    for name, parse, meaning in [
        ("max_graphs", _within(int, 1, 512), "of prefill, verify and draft together"),
        ("max_model_len", _within(int, 2, 2**24), "as for vllm serve"),
        ("max_num_seqs", _within(int, 1, 4096), "as for vllm serve"),
        ("max_num_batched_tokens", _within(int, 2, 2**20), "as for vllm serve"),
        ("acceptance", _within(float, 0, 1), "chance of each draft, after those before it"),
        ("load", _within(float, 1e-6, 1e9), "replay a log this many times as fast"),
        ("step_ms", _within(float, 1e-3, 1e6), "a step's time in a replay, without its tokens"),
        ("token_ms", _within(float, 0, 1e6), "and for each of those"),
        ("hold_out", _within(float, 0, 0.9), "score on this last share, and tune on the rest"),
    ]:
        _add_option(tune, f"--{name.replace('_', '-')}", parse, getattr(TuningArgs, name), meaning)
    own = "(default: a trace's own, else {})".format
    add("--block-size", type=_within(int, 1, MAX_BLOCK_SIZE), help=own(TuningArgs.block_size))
    flags = "--num-speculative-tokens", "-k"
    add(*flags, dest="drafts", type=_within(int, 0, MAX_DRAFTS), help=own(TuningArgs.drafts))


def _add_option(
    parser: argparse.ArgumentParser, flag: str, parse: Callable, default: Any, meaning: str
) -> None:
    parser.add_argument(flag, type=parse, default=default, help=f"{meaning} (default: {default})")


def _train_options(train: argparse.ArgumentParser) -> None:
    train.usage = "%(prog)s [TARGET] --output OUTPUT [options]"
    train.description = "TARGET is a model's name or folder."
    train.epilog = "Other options are vLLM's engine arguments, such as --tensor-parallel-size."
    # No option has a default here, since one that is not given may be in a settings file.
    train.add_argument("--config", type=Path, help="settings in YAML or JSON, which these outrank")
    for name, field in TrainConfig.model_fields.items():
        flag, meaning = f"--{name.replace('_', '-')}", field.description
        if field.annotation is bool:
            train.add_argument(flag, action="store_true", default=None, help=meaning)
        elif meaning:
            is_plain = not field.is_required() and field.default is not None
            meaning += f" (default: {field.default})" * is_plain
            train.add_argument(flag, required=field.is_required(), help=meaning)
