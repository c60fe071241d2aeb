"""The `hpu-specdec` command."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hpu_specdec.training.plan import Plan


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    os.environ["VLLM_TARGET_DEVICE"] = "hpu"
    if command != "doctor":  # Which reports on the plugins as `vllm serve` would find them.
        os.environ.setdefault("VLLM_PLUGINS", "hpu_specdec")
    # So that a polite kill cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Imported late, since vLLM takes seconds to load and picks its platform as it does.
        if command == "demo":
            from hpu_specdec.demo import demo

            demo(**options)
        elif command == "doctor":
            from hpu_specdec.doctor.report import doctor

            return 0 if doctor() else 1
        else:
            from hpu_specdec.training.run import train

            train(Plan(**options))
    except (ValueError, OSError) as error:
        print(f"hpu-specdec {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " Run the same command to go on." if command == "train" else ""
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return 130
    return 0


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
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser(
        "demo", help="serve SmolLM2-135M-Instruct with and without speculation, and compare"
    )
    demo.add_argument(
        "--prompt",
        dest="prompts",
        metavar="TEXT",
        action="append",
        help="ask this instead of the built-in questions; may be repeated",
    )
    demo.add_argument(
        "--max-tokens",
        type=_within(int, 1, 1024),
        default=128,
        help="the longest answer (default: %(default)s)",
    )

    commands.add_parser("doctor", help="check the installation, and the device against the CPU")

    train = commands.add_parser("train", help="train an EAGLE-3 head on a target's own answers")
    train.add_argument("target", metavar="TARGET", help="a model's name or folder")
    train.add_argument("--output", type=Path, required=True, help="the head's folder")
    train.add_argument(
        "--prompts", type=Path, help="text or JSON Lines (default: the target invents them)"
    )
    for name, parse, meaning in [
        ("tokens", _within(int, 1), "answer tokens to generate"),
        ("max_answer_tokens", _within(int, 2, 8192), "the longest answer"),
        ("temperature", _within(float, 0, 2), "of the answers"),
        ("epochs", _within(int, 1), "passes over the answers"),
        ("learning_rate", _within(float, 1e-6, 1), "at its peak"),
        ("draft_vocab_size", _within(int, 1), "tokens that the head can draft"),
        ("seed", _within(int, 0, 2**31 - 1), "of the prompts, the answers and the training"),
    ]:
        train.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse,
            default=getattr(Plan, name),
            help=f"{meaning} (default: %(default)s)",
        )
    train.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default=Plan.dtype,
        help="of the target (default: %(default)s)",
    )
    return parser
