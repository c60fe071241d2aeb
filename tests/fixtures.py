"""The fixtures that all tests share, and the choice and order of tests."""

import gc
import logging
import math
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import tests.environment  # noqa: F401

# isort: split
import pytest
from filelock import FileLock
from vllm.config import set_current_vllm_config
from vllm.distributed import model_parallel_is_initialized
from vllm.model_executor.models import registry
from vllm.v1.engine import core

from hpu_specdec import logger
from hpu_specdec.config import numba_cache
from hpu_specdec.devices import device_class
from hpu_specdec.scheduler import policy
from tests.support.checkpoints.cache import FOLDER
from tests.support.checkpoints.models import make_head, save_head, save_letters, save_target
from tests.support.checkpoints.pairs import make_pair
from tests.support.devices import DEVICE, LAZY, not_on_sim, wide
from tests.support.dynamo import dynamo_once, without_dynamo
from tests.support.edges import TIGHT
from tests.support.engine import Engine, release_closed_engines, speculation

# vLLM would start a Python for each model class that it has not seen, to keep CUDA out of this one.
registry._run_in_subprocess = lambda inspect: inspect()

# vLLM freezes the heap as each engine starts, after which nothing of a closed one is collected.
core.freeze_gc_heap = lambda: None

# vLLM has PyTorch look for NVIDIA's library at each question about CUDA, which Dynamo asks for
# every operator that it traces.
del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]

# pytest listens to every logger, and Dynamo dumps each graph when this one has a listener.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


def compile_in_turn(*args, make=numba_cache.compile_with_cache, **options):
    """While one process compiles a kernel the others wait, and then find it in the cache."""

    def decorate(function):
        with FileLock(FOLDER / f"{function.__name__}.lock"):
            return make(*args, **options)(function)

    return decorate


numba_cache.compile_with_cache = compile_in_turn

# Most tests count on every step of a fixed k having its drafts. The rest use `plain_steps`.
STEPS_BETWEEN_PLAIN_STEPS = policy.STEPS_BETWEEN_PLAIN_STEPS
policy.STEPS_BETWEEN_PLAIN_STEPS = math.inf, math.inf

KEPT = [{}, TIGHT, TIGHT | {"async_scheduling": False}]


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if DEVICE == "sim" and LAZY and not item.get_closest_marker("lazy"):
            return False
        return config.getoption("wide") or not item.get_closest_marker("wide")

    def order(item):
        return next((mark.args[0] for mark in item.iter_markers("order")), math.inf)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = sorted(filter(is_wanted, items), key=order)


def pytest_collection_finish():
    gc.freeze()  # The collector would otherwise walk through all that was imported.


@pytest.fixture(scope="session", autouse=True)
def _little_for_dynamo(pytestconfig):
    """It takes seconds for each layer of a region. Tests of the regions put the limit back."""
    if DEVICE == "sim":
        device_class().limits = replace(device_class().limits, max_region_layers=1)
    with dynamo_once() if pytestconfig.getoption("wide") else without_dynamo():
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    return save_letters(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="session")
def head(target):
    return make_head(target, own=["lm_head"], draft_vocab_size=90, steps=400)


@pytest.fixture(scope="session")
def head_folder(head, tmp_path_factory):
    return save_head(head, tmp_path_factory.mktemp("head"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """The other families of target, each with a drafter, by their names in `PAIRS`."""
    return partial(make_pair, root=tmp_path_factory.mktemp("pairs"))


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.fixture
def plain_steps(monkeypatch):
    """Engines measure a plain step now and then, as they do outside the tests."""
    monkeypatch.setattr(policy, "STEPS_BETWEEN_PLAIN_STEPS", STEPS_BETWEEN_PLAIN_STEPS)


@pytest.fixture
def few_buckets(monkeypatch):
    """One bucket for prefill and one for decode, which makes a warm-up short."""
    for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
        monkeypatch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")


@pytest.fixture(scope="session")
def started():
    return {}


@pytest.fixture(autouse=True)
def _close_the_tests_engines(started):
    before = set(Engine.open)
    yield
    for engine in Engine.open - before - {*started.values()}:
        engine.close()


@pytest.fixture(scope="module", autouse=True)
def _close_the_modules_engines(started):
    """Only the few that most modules use stay open, since their warm-up takes long."""
    yield
    for key in started.keys() - {engine_key(3, options) for options in KEPT}:
        del started[key]
    for engine in Engine.open - {*started.values()}:
        engine.close()
    release_closed_engines()


def engine_key(k, options):
    return repr((k, *sorted(({"warm": k == 3 and options in KEPT[:2]} | options).items())))


@pytest.fixture(scope="session")
def engines(target, head_folder, started, pytestconfig):
    """Engines on the tiny target, shared between the tests that ask for the same one."""

    def engine(k=3, **options):
        if (key := engine_key(k, options)) not in started:
            options = {"warm": k == 3 and options in KEPT[:2]} | options
            config = speculation(head_folder, k) if k else None
            is_for_dynamo = key == engine_key(3, {}) and not pytestconfig.getoption("wide")
            with dynamo_once(by_form=False) if is_for_dynamo else nullcontext():
                started[key] = Engine(target, config, **options)
        if not model_parallel_is_initialized():  # vLLM's shutdown of any engine ends all groups.
            with set_current_vllm_config(started[key].worker.vllm_config):
                started[key].worker.init_device()
        assert not started[key].busy
        started[key].llm.reset_prefix_cache()
        return started[key]

    return engine


@pytest.fixture(params=["async", pytest.param("sync", marks=[wide, not_on_sim])])
def tight(engines, request):
    """Speculation with k = 3 on a small budget and a small cache, under each scheduler."""
    return engines(**TIGHT, **({} if request.param == "async" else {"async_scheduling": False}))
