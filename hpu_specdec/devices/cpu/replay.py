"""Graph capture on the CPU: trace once for each shape, then replay without running any Python.

A graph that only launches our kernels becomes a `Program`, and any other goes to TorchScript's
interpreter. Neither generates code, so a capture takes milliseconds. Weights and caches are inputs
of a trace, not constants in it, which lets one trace serve every layer of a kind.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hpu_specdec.devices import Device
from hpu_specdec.devices.cpu.heap import return_freed_memory
from hpu_specdec.devices.graphs import Graphs
from hpu_specdec.devices.signatures import rebuilder, signature, tensors_in


class _Trace(NamedTuple):
    replay: Callable[..., list[Tensor]]
    outputs: list[tuple[torch.Size, torch.dtype]]
    rebuild: Callable[[Iterator[Tensor]], Any]


class TracedGraphs(Graphs):
    bytes_per_warm_up_pass = 2**20  # as for a Llama in float32

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.skips_replays = False  # This is set within `compile_only`.
        self._graphs: list[Graph] = []

    def _wrap(self, family: str, function: Callable, state: Sequence[nn.Module]) -> Callable:
        self._graphs.append(Graph(self, family, function, state))
        return self._graphs[-1]

    @contextmanager
    def compile_only(self, written: Iterable[Tensor]) -> Iterator[None]:
        """A capture runs for real, on padding, and so leaves no garbage."""
        self.skips_replays = True
        try:
            yield
        finally:
            self.skips_replays = False
            return_freed_memory()

    def clear(self) -> None:
        for graph in self._graphs:
            graph.clear()
        return_freed_memory()


class Graph:
    """The traces of one function, by signature."""

    def __init__(
        self, owner: TracedGraphs, family: str, function: Callable, state: Sequence[nn.Module]
    ) -> None:
        self._owner, self._family, self._function = owner, family, function
        self._state = nn.ModuleList(state)
        self._traces: dict[Hashable, _Trace] = {}
        self._tensors: dict[nn.Module, list[Tensor]] = {}

    def __call__(self, *args: Any) -> Any:
        if not self._owner.capturing:
            return self._function(*args)
        self._owner.counters.launches += 1
        if (trace := self._traces.get(key := signature(args))) is None:
            # The tracer tells tensors apart by identity, so one that is passed twice needs two.
            return self._capture(key, tree_map_only(Tensor, Tensor.detach, args))
        return self._replay(trace, args)

    def _replay(self, trace: _Trace, args: Sequence[Any]) -> Any:
        if self._owner.skips_replays:
            # Zero is the null slot and the null block, so these are safe even as indices.
            return trace.rebuild(torch.zeros(size, dtype=dtype) for size, dtype in trace.outputs)
        # The optimising executor would profile and recompile while serving.
        before = torch._C._get_graph_executor_optimize(False)
        try:
            return trace.rebuild(iter(trace.replay(*self._inputs(args))))
        finally:
            torch._C._set_graph_executor_optimize(before)

    def clear(self) -> None:
        self._traces.clear()
        self._tensors.clear()

    def _inputs(self, args: Sequence[Any]) -> list[Tensor]:
        inputs = list(tensors_in(args))
        for module in (*args, self._state):
            if isinstance(module, nn.Module):
                # These are collected at the first capture, when the caches have their final size.
                if module not in self._tensors:
                    self._tensors[module] = [*module.parameters(), *module.buffers()]
                inputs += self._tensors[module]
        return inputs

    def _capture(self, key: Hashable, args: Sequence[Any]) -> Any:
        inputs = self._inputs(args)
        self._owner.counters.graphs[self._family] += 1
        if program := self._record(args, inputs):
            outputs = [(shape, torch.float32) for shape in program.output_shapes]
            self._traces[key] = _Trace(program, outputs, program.rebuild)
            return self._replay(self._traces[key], args)
        result = None

        def run(*_: Tensor) -> tuple[Tensor, ...]:
            nonlocal result
            result = self._function(*args)
            return tuple(tensors_in(result)) or (inputs[0],)  # A trace must return something.

        with warnings.catch_warnings():
            # The tracer warns that shapes become constants, which is what we want.
            warnings.simplefilter("ignore")
            # `torch.jit.trace` would keep every graph in a registry until the process ends.
            graph, _ = torch._C._create_graph_by_tracing(
                run, tuple(inputs), lambda _: "", True, False
            )
        _refuse_hidden_tensors(graph)
        torch._C._jit_pass_peephole(graph, False)  # Folds the shape arithmetic.
        torch._C._jit_pass_constant_propagation(graph)

        self._traces[key] = _Trace(
            torch._C._create_function_from_graph("replay", graph),
            [(tensor.shape, tensor.dtype) for tensor in tensors_in(result)],
            rebuilder(result),
        )
        return result

    def _record(self, args: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
        from hpu_specdec.devices.cpu.programs import NotRecordable, Program

        # A hot swap may change the dtype of the state's weights, and with it the kernels.
        if not self._state:
            with suppress(NotRecordable):
                return Program(lambda: self._function(*args), inputs)
        return None


def _refuse_hidden_tensors(graph: Any) -> None:
    """A tensor that is no input would be frozen into the trace and silently go stale."""
    for node in graph.findAllNodes("prim::Constant"):
        value = node.output().toIValue()
        if isinstance(value, Tensor) and value.dim() > 0:
            raise RuntimeError(
                f"A graph reads a tensor of shape {list(value.shape)} that is neither an "
                "argument nor part of its state."
            )
