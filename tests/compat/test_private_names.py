"""Only compat/ and our scheduler use vLLM's private names, which any release may change."""

import ast
import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import vllm

import hpu_specdec

PACKAGE = Path(hpu_specdec.__file__).parent
# A function, a class, an attribute, a field or a constant.
DEFINITION = re.compile(r"^ *(?:async def |def |class |self\.|)(_[^\W_]\w*)(?:[(:]| =)", re.M)
# Every platform has to set the first, and the others are public on a named tuple.
NOT_PRIVATE = {"_enum", "_fields", "_asdict", "_replace"}
IN_THE_SCHEDULER = {
    *("_preempt_request", "_handle_blocked_waiting_request", "_mamba_block_aligned_split"),
    *("_update_after_schedule", "_update_request_with_output", "_handle_stopped_request"),
    *("_update_request_as_session", "_free_request", "_free_request_blocks"),
    "_try_schedule_encoder_inputs",
}


@cache
def vllms_sources():
    return [file.read_text("utf-8") for file in Path(vllm.__file__).parent.rglob("*.py")]


def is_defined_in_vllm(name):
    return any(name in DEFINITION.findall(text) for text in vllms_sources() if name in text)


@cache
def names_inherited_from(module, name):
    ancestors = inspect.getmro(getattr(import_module(module), name))
    vllms = [ancestor for ancestor in ancestors if ancestor.__module__.startswith("vllm.")]
    return {name for ancestor in vllms for name in DEFINITION.findall(inspect.getsource(ancestor))}


def private_names(source):
    """Names that the source imports from vLLM, reads on another object, or has from a base."""
    nodes = list(ast.walk(ast.parse(source)))
    imported, origins, own, foreign, inherited = set(), {}, set(), set(), set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            origins |= {
                alias.asname or alias.name: (node.module, alias.name) for alias in node.names
            }
            if node.module.split(".")[0] == "vllm":
                parts = [*node.module.split("."), *(alias.name for alias in node.names)]
                imported |= {part for part in parts if re.match("_[^_]", part)}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name) | ast.FunctionDef(name):
                own.add(name)
            case ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(owner, name):
                if not ast.unparse(owner).startswith(("torch", "aten")):
                    foreign.add(name)
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]):
                foreign.add(name)
            case ast.ClassDef(bases=bases):
                for module, name in filter(None, (origins.get(ast.unparse(b)) for b in bases)):
                    # A Gaudi's classes cannot be imported without Intel's bridge.
                    if re.match(r"vllm|hpu_specdec\.(?!devices)", module):
                        inherited |= names_inherited_from(module, name)
    private = {name for name in foreign - NOT_PRIVATE if re.match("_[^_]", name)}
    return imported | set(filter(is_defined_in_vllm, private)) | (own & inherited - NOT_PRIVATE)


def test_no_private_name_outside_compat():
    files = [file for file in PACKAGE.rglob("*.py") if PACKAGE / "compat" not in file.parents]
    found = {str(file.relative_to(PACKAGE)): private_names(file.read_text()) for file in files}
    assert "runner/worker.py" in found
    assert {file: names for file, names in found.items() if names} == {
        "scheduler/scheduler.py": IN_THE_SCHEDULER
    }


SUBCLASS = (
    "from hpu_specdec.scheduler.scheduler import HPUScheduler\nclass Ours(HPUScheduler):\n    "
)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from vllm.sampling_params import _is_non_tekken_mistral", "_is_non_tekken_mistral"),
        ("manager._get_reasoner(request)", "_get_reasoner"),
        ("getattr(constraint, '_backend')", "_backend"),
        (SUBCLASS + "def _free_request(self): ...", "_free_request"),
        (SUBCLASS + "def _ours(self): self._inflight_prefills.clear()", "_inflight_prefills"),
    ],
    ids=["import", "attribute", "getattr", "override", "inherited"],
)
def test_each_kind_of_use_is_found(source, name):
    assert private_names(source) == {name}
