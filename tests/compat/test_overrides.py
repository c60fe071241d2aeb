"""An override of a method that vLLM has renamed is never called, and raises no error."""

import inspect
import pkgutil
from collections import defaultdict
from importlib import import_module

from vllm.v1.worker.gpu_worker import Worker

import hpu_specdec
from hpu_specdec.runner.worker import HPUWorker

# For each of vLLM's classes that ours derive from, these are the methods that we override.
OVERRIDDEN = {
}
# Simulating Intel's bridge, which these need, would change this process.
NEED_THE_BRIDGE = ("hpu_specdec.devices.hpu", "hpu_specdec.devices.sim")


def our_classes():
    for found in pkgutil.walk_packages(hpu_specdec.__path__, "hpu_specdec."):
        if not found.name.startswith(NEED_THE_BRIDGE):
            classes = inspect.getmembers(import_module(found.name), inspect.isclass)
            yield from (each for _, each in classes if each.__module__ == found.name)


def methods_of(cls):
    kinds = classmethod, staticmethod, property
    found = (n for n, v in vars(cls).items() if inspect.isfunction(v) or isinstance(v, kinds))
    return {name for name in found if not name.startswith("__")}


def test_every_method_that_we_override_is_in_its_base_class():
    overridden = defaultdict(set)
    for cls in our_classes():
        if base := next((each for each in cls.mro() if each.__module__.startswith("vllm.")), None):
            overridden[base.__name__] |= {name for name in methods_of(cls) if hasattr(base, name)}
    expected = {base: set(names.split()) for base, names in OVERRIDDEN.items()}
    assert {base: names for base, names in overridden.items() if names} == expected


def test_the_workers_other_methods_are_those_that_executors_call_by_name():
    public = {name for name in methods_of(HPUWorker) if not name.startswith(("_", "hpu_specdec"))}
    assert {name for name in public if not hasattr(Worker, name)} == set()
