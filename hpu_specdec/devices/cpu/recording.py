"""Watching a function run, to learn the launches that would do the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_specdec.devices.cpu import kernels
from hpu_specdec.devices.cpu.operators import NoKernel, copy_elements, lower
from hpu_specdec.devices.cpu.programs import Fallback, Program, Step, storage_of
from hpu_specdec.devices.signatures import tensors_in

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Recording:
    """Each address is noted as a source and an offset. The sources are numbered from 1: first the
    inputs, and then each tensor that the function allocates."""

    def __init__(self, inputs: Sequence[Tensor], is_running: bool) -> None:
        self.is_running, self._num_inputs = is_running, len(inputs)
        self._by_storage: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for source, tensor in enumerate(inputs, 1):
            self._by_storage[storage_of(tensor)].append((tensor.data_ptr(), source))
        self._sizes: list[int] = []  # of what was allocated
        self._steps: list[Step] = []
        self._constants: list[Tensor] = []

    @contextmanager
    def of_operators(self) -> Iterator[None]:
        with kernels.recorded_by(self), _Operators(self):
            yield

    @contextmanager
    def without_running(self) -> Iterator[None]:
        """Within this, launches repeat what has been done already."""
        before, self.is_running = self.is_running, False
        try:
            yield
        finally:
            self.is_running = before

    def allocated(self, tensor: Tensor) -> None:
        """It need not be held, since whatever takes its memory is noted in its place."""
        self._sizes.append(tensor.untyped_storage().nbytes())
        start = storage_of(tensor)
        self._by_storage[start] = [(start, self._num_inputs + len(self._sizes))]

    def launched(self, launch: kernels.Launch, fallback: Fallback | None = None) -> None:
        values, sources = list(launch), [0] * len(launch)
        for index, each in enumerate(launch):
            if isinstance(each, Tensor):
                sources[index], values[index] = self._place(each)
        self._steps.append(Step(values, sources, fallback))

    def keep(self, constant: Tensor) -> None:
        self._constants.append(constant)
        self._by_storage[storage_of(constant)] = [(0, 0)]

    def finish(self, outputs: Sequence[Tensor]) -> Program:
        sources: list[int] = []
        with kernels.recorded_by(self), self.without_running():
            for output in outputs:
                source = self._place(output)[0]
                is_own = source > self._num_inputs and source not in sources
                is_whole = is_own and self._sizes[source - self._num_inputs - 1] == output.nbytes
                if not (is_whole and output.is_contiguous()):
                    copy_elements(kernels.empty(*output.shape, dtype=output.dtype), output)
                    source = self._num_inputs + len(self._sizes)
                sources.append(source)
        made = dict(zip(sources, outputs, strict=True))
        return Program(self._steps, self._num_inputs, self._sizes, made, self._constants)

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        if not (address := tensor.data_ptr()):  # It is empty.
            return 0, 0
        if (storage := storage_of(tensor)) not in self._by_storage:
            if tensor.dim() > 0:  # It would be frozen into the graph, and silently go stale.
                raise RuntimeError(
                    f"A graph reads a tensor of shape {list(tensor.shape)} that is neither an "
                    "argument nor part of its state."
                )
            self.keep(tensor)
        start, source = max(each for each in self._by_storage[storage] if each[0] <= address)
        return source, address - start


class _Operators(TorchDispatchMode):
    """Each of PyTorch's operators runs, which gives its outputs' shapes, and is then recorded."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and guarding against that slows every operator.

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if operator is torch.ops.aten.lift_fresh.default:  # This is `torch.tensor`.
            recording.keep(args[0])
            operator = torch.ops.aten.clone.default
        elif _is_made_of_others(operator):
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        known = {storage_of(each) for each in tensors_in((args, kwargs))}
        result = operator(*args, **kwargs)
        outputs = list(tensors_in(result))
        new = [each for each in outputs if storage_of(each) not in known]
        if outputs and not (new or _writes(operator)):  # These are views.
            return result
        for each in new:
            recording.allocated(each)
        with recording.without_running():
            try:
                lower(operator, result, args, kwargs)
            except NoKernel:
                fallback = Fallback(operator, args, kwargs, result)
                recording.launched([*tensors_in((args, kwargs)), *outputs], fallback)
        return result


@cache
def _writes(operator: Any) -> bool:
    if operator.namespace != "aten":  # vLLM's all-reduce writes its input, and does not say so.
        return True
    return operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags


@cache
def _is_made_of_others(operator: Any) -> bool:
    """One that may be a view, such as `reshape`, is at most a copy. `one_hot` reads its data."""
    is_whole = operator.is_view or operator is torch.ops.aten.one_hot.default
    return not is_whole and operator.has_kernel_for_dispatch_key(_COMPOSITE)
