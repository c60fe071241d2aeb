"""Letting the scheduler call the workers. vLLM gives it their config, but not their executor."""

from weakref import WeakValueDictionary, proxy

from vllm.config import VllmConfig
from vllm.v1.executor.abstract import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

# These are by the identity of their configs. The references are weak, since ZeroMQ hangs if an
# executor's sockets are left to the garbage collector.
executors: WeakValueDictionary[int, Executor] = WeakValueDictionary()


def executor_of(config: VllmConfig) -> Executor:
    return proxy(executors[id(config)])


class HPUUniProcExecutor(UniProcExecutor):
    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        executors[id(vllm_config)] = self


class HPUMultiprocExecutor(MultiprocExecutor):
    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        executors[id(vllm_config)] = self
