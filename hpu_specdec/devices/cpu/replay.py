"""Graph capture on the CPU: record once for each shape, then replay without running any Python.

No code is generated, so a capture takes milliseconds. Weights and caches are inputs of a program,
not constants in it, which lets one program serve every layer of a kind.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from hpu_specdec import logger
from hpu_specdec.devices import Device
from hpu_specdec.devices.cpu.heap import return_freed_memory
from hpu_specdec.devices.cpu.kernels import recorded_by
from hpu_specdec.devices.cpu.programs import Program, storage_of
from hpu_specdec.devices.cpu.recording import Recording
from hpu_specdec.devices.graphs import Function, Graphs
from hpu_specdec.devices.signatures import kind_of, rebuilder, tensors_in


class _Capture(NamedTuple):
    program: Program
    rebuild: Callable[[Iterator[Tensor]], Any]


class _Call(NamedTuple):
    program: Program
    inputs: list[Tensor]
    state: list[Tensor]
    outputs: list[Tensor]


class NativeGraphs(Graphs):
    bytes_per_warm_up_pass = 2**17  # as for a Llama in float32

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.skips_replays = False  # This is set within `compile_only`.
        self.calls: list[_Call] | None = None  # This is a list while a `JoinedGraph` is captured.
        self.fallbacks: set[str] = set()  # the operators that some graph leaves to PyTorch
        self._graphs: list[Graph] = []

    def _wrap(self, family: str, function: Callable, state: Sequence[nn.Module]) -> Callable:
        self._graphs.append(Graph(self, family, function, state))
        return self._graphs[-1]

    def join(self, family: str, function: Function) -> Function:
        self._graphs.append(graph := JoinedGraph(self, family, function, ()))
        # The stopwatch times the graphs within.
        return cast(Function, lambda *args: (graph if self.stopwatch is None else function)(*args))

    @contextmanager
    def compile_only(self, written: Iterable[Tensor]) -> Iterator[None]:
        """A capture runs PyTorch's operators, on padding and zeros, and so leaves no garbage."""
        self.skips_replays = True
        try:
            yield
        finally:
            self.skips_replays = False
            return_freed_memory()

    def on_ready(self) -> None:
        if self.fallbacks:
            logger.info(
                "The CPU device has no kernel for these uses of %s, so its graphs call PyTorch.",
                ", ".join(sorted(self.fallbacks)),
            )

    def clear(self) -> None:
        for graph in self._graphs:
            graph.clear()
        return_freed_memory()


class Graph:
    """The programs of one function, by signature."""

    def __init__(
        self, owner: NativeGraphs, family: str, function: Callable, state: Sequence[nn.Module]
    ) -> None:
        self._owner, self._family, self._function = owner, family, function
        self._state = nn.ModuleList(state)
        self._captures: dict[Hashable, Any] = {}
        self._of_modules: dict[tuple[nn.Module, ...], tuple[list[Tensor], list[int]]] = {}

    def __call__(self, *args: Any) -> Any:
        owner = self._owner
        if not owner.capturing:
            return self._function(*args)
        owner.counters.launches += 1
        inputs: list[Tensor] = []
        modules: list[nn.Module] = [self._state]
        key = _flatten(args, inputs, modules)
        state, addresses = self._state_of(tuple(modules))
        if (capture := self._captures.get(key)) is None:
            return self._capture(key, args, inputs, state)
        if owner.skips_replays:
            # Zero is the null slot and the null block, so these are safe even as indices.
            outputs = [torch.zeros(size, dtype=dtype) for size, dtype in capture.program.outputs]
        else:
            outputs = capture.program([*map(Tensor.data_ptr, inputs), *addresses])
        if owner.calls is not None:
            owner.calls.append(_Call(capture.program, inputs, state, outputs))
        return capture.rebuild(iter(outputs))

    def clear(self) -> None:
        self._captures.clear()
        self._of_modules.clear()

    def _state_of(self, modules: tuple[nn.Module, ...]) -> tuple[list[Tensor], list[int]]:
        """These are collected at the first capture, when the caches have their final size."""
        if modules not in self._of_modules:
            state = [each.data for own in modules for each in (*own.parameters(), *own.buffers())]
            self._of_modules[modules] = state, [each.data_ptr() for each in state]
        return self._of_modules[modules]

    def _capture(self, key: Hashable, args: Any, inputs: list[Tensor], state: list[Tensor]) -> Any:
        owner, apart = self._owner, _apart(inputs, state)
        recording = Recording([*apart, *state], is_running=not owner.skips_replays)
        args = rebuilder(args)(iter(apart))
        with recording.of_operators():
            result = self._function(*args)
        outputs = list(tensors_in(result))
        self._captures[key] = capture = _Capture(recording.finish(outputs), rebuilder(result))
        owner.counters.graphs[self._family] += 1
        owner.fallbacks |= {each.overloadpacket.__name__ for each in capture.program.fallbacks}
        # A replay gives whole tensors of their own.
        outputs = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
        if owner.calls is not None:
            owner.calls.append(_Call(capture.program, inputs, state, outputs))
        return capture.rebuild(iter(outputs))


class JoinedGraph(Graph):
    """Its program has one launch for each graph that the function calls."""

    def _capture(self, key: Hashable, args: Any, inputs: list[Tensor], state: list[Tensor]) -> Any:
        owner = self._owner
        owner.counters.launches -= 1  # The graphs within count themselves.
        if key in self._captures:  # They call PyTorch, which only Python can do.
            return self._function(*args)
        inputs = _apart(inputs, state)
        calls: list[_Call] = []
        owner.calls = calls
        try:
            result = self._function(*rebuilder(args)(iter(inputs)))
        finally:
            owner.calls = None
        self._captures[key] = None
        if not any(any(call.program.fallbacks) for call in calls):
            recording = Recording(inputs, is_running=False)
            with recorded_by(recording):
                for call in calls:
                    for each in call.state:
                        recording.keep(each)
                    for each in (made := [*call.outputs, call.program.new_scratch()]):
                        recording.allocated(each)
                    call.program.launch([*call.inputs, *call.state, *made])
            program = recording.finish(list(tensors_in(result)))
            self._captures[key] = _Capture(program, rebuilder(result))
        return result


def _flatten(values: Sequence[Any], tensors: list[Tensor], modules: list[nn.Module]) -> Hashable:
    """Return what tells one capture from another, and collect the tensors and the modules."""
    key: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value if value.is_contiguous() else value.contiguous())
            key.append((value.shape, value.dtype))
        elif isinstance(value, (tuple, list)):
            key.append(_flatten(value, tensors, modules))
        elif isinstance(value, nn.Module):
            modules.append(value)
            key.append(kind_of(value))
        else:
            key.append(value)
    return tuple(key)


def _apart(inputs: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    """A recording tells tensors apart by their memory, which a later call's may not share."""
    taken, found = set(map(storage_of, state)), []
    for each in inputs:
        found.append(each.clone() if storage_of(each) in taken else each)
        taken.add(storage_of(each))
    return found
