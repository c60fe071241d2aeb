"""Buckets from a file: ours, which is JSON, or vllm-hpu-extension's, which is Python tuples."""

import ast
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hpu_specdec.buckets.ranges import MAX_SHAPES
from hpu_specdec.config.jsonfiles import first_error
from hpu_specdec.config.limits import cdiv
from hpu_specdec.config.textfiles import file_error, read_lines

MAX_FILE_BYTES = 2**20
# This counts vllm-gaudi's buckets with their ranges written out. Many may give one of ours.
MAX_LISTED = 250_000

_Size = Annotated[int, Field(ge=1, lt=2**31)]
_Pairs = Annotated[list[tuple[_Size, _Size]], Field(max_length=MAX_SHAPES)]


class BucketFile(BaseModel):
    """A kind of pass that has no shapes here keeps its defaults."""

    model_config = ConfigDict(extra="forbid", strict=True)

    version: Literal[1]
    block_size: _Size
    prefill: _Pairs  # tokens in the pass, blocks of the request so far
    decode: _Pairs  # requests, blocks of them all


def read_ours(path: Path, block_size: int) -> BucketFile:
    try:
        buckets = BucketFile.model_validate_json("".join(read_lines(path, MAX_FILE_BYTES)))
    except ValidationError as error:
        raise file_error(path, f"not a bucket file ({first_error(error)})") from None
    if buckets.block_size != block_size:
        raise ValueError(f"{path} is for blocks of {buckets.block_size} tokens, not {block_size}.")
    return buckets


class VllmGaudisFile(BucketFile):
    has_prompt_batches: bool  # whether a prompt bucket has a batch size above 1


def read_vllm_gaudis(path: Path, block_size: int) -> VllmGaudisFile:
    """A line is (batch, query, blocks). Query 1 is a decode; a prompt counts earlier blocks."""
    prefill, decode, listed, is_batched = set(), set(), 0, False
    for number, line in enumerate(read_lines(path, MAX_FILE_BYTES), 1):
        if not line.partition("#")[0].strip():
            continue
        try:
            fields = _fields(line.strip())
            # `product` writes out every range, even beside one that is empty.
            listed += prod(len(field) or 1 for field in fields)
            if listed > MAX_LISTED:
                raise ValueError(f"the limit is {MAX_LISTED:,} buckets in all, with their repeats")
            for rows, query, blocks in product(*fields):
                if min(rows, query) < 1 or blocks < (query == 1):
                    raise ValueError("a size is too small")
                if query == 1:
                    decode.add((rows, blocks))
                else:
                    prefill.add((query, blocks + cdiv(query, block_size)))
                    is_batched |= rows > 1
            if max(len(prefill), len(decode)) > MAX_SHAPES:
                raise ValueError(f"the limit is {MAX_SHAPES:,} buckets of a kind")
        except (SyntaxError, ValueError) as error:
            raise file_error(path, getattr(error, "msg", error), number) from None
    if not prefill and not decode:
        raise ValueError(f"{path} holds no buckets.")
    lists = {"prefill": sorted(prefill), "decode": sorted(decode)}
    return VllmGaudisFile(version=1, block_size=block_size, has_prompt_batches=is_batched, **lists)


def _fields(line: str) -> list[list[int] | range]:
    match ast.parse(line, mode="eval").body:
        case ast.Tuple([_, _, _] as parts):
            return [_field(part) for part in parts]
    raise ValueError("expected three fields in parentheses")


def _field(node: ast.expr) -> list[int] | range:
    match node:
        case ast.List(items):
            return [_number(item) for item in items]
        case ast.Call(ast.Name("range"), [_, _] | [_, _, _] as bounds, []):
            return range(*map(_number, bounds))
    return [_number(node)]


def _number(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**30:
        return node.value
    raise ValueError("expected a whole number, a list of them, or range(start, stop, step)")
