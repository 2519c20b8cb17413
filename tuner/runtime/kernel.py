"""A compiled program that is safe to call with any array."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from space.analysis import expressions as ex
from space.cpu import Cpu, detect
from space.program import Program, build
from tasks.task import Task, numpy_dtype
from tuner.errors import InputError
from tuner.runtime import arrays, library
from tuner.runtime.threads import use_threads

_Tensor = tvm.runtime.Tensor


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Sequence[int | str]  # a symbolic extent goes by its text
    dtype: str
    is_output: bool
    is_constant: bool

    def view(self, given: Any, sizes: dict[str, int]) -> np.ndarray:
        """`given` as a NumPy array of the right type. `sizes` collects the symbolic extents."""
        try:
            array = arrays.as_numpy(given)
        except (TypeError, ValueError, AttributeError, BufferError):
            raise InputError(
                f"argument {self.name} is a {type(given).__name__} that cannot be read; "
                "pass a NumPy, TVM or DLPack array on the CPU."
            ) from None
        for extent, size in zip(self.shape, array.shape, strict=False):
            if isinstance(extent, str):
                sizes.setdefault(extent, size)
        wanted = tuple(sizes.get(n, n) if isinstance(n, str) else n for n in self.shape)
        if array.shape != wanted:
            raise InputError(f"argument {self.name} has shape {array.shape}; pass {wanted}.")
        if array.dtype != numpy_dtype(self.dtype):
            raise InputError(f"argument {self.name} has dtype {array.dtype}; pass {self.dtype}.")
        if self.is_output and not array.flags.writeable:
            raise InputError(f"argument {self.name} is read-only; pass an array to write into.")
        return array


@dataclass(frozen=True)
class Signature:
    """All that calling a compiled `Program` takes, as plain data."""

    parameters: Sequence[Parameter]
    arguments: Sequence[int]
    pack_arguments: Sequence[int]
    packed: Sequence[tuple[Sequence[int], str]]
    threads: int
    script: str


class Kernel:
    """Call it with the PrimFunc's own arguments, less the bound ones. Outputs are filled in."""

    def __init__(
        self,
        module: tvm.runtime.Module,
        signature: Signature,
        cpu: Cpu,
        bound: Mapping[int, np.ndarray | None] = {},
        packed: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._module, self._signature, self._cpu = module, signature, cpu
        self._main = module["main"]
        self._bound = dict(bound)  # None for a constant that lives on in `packed` alone
        self._packed = [] if not signature.packed else packed
        self._free = [i for i in range(len(signature.parameters)) if i not in bound]
        self._tensors = {i: arrays.as_tensor(a) for i, a in bound.items() if a is not None}
        self._packed_tensors = [arrays.as_tensor(array) for array in self._packed or ()]
        # A direct call passes the caller's tensors on, so TVM must see and check each of them.
        free = [signature.parameters[i] for i in self._free]
        is_static = all(isinstance(n, int) for parameter in free for n in parameter.shape)
        self._is_direct = is_static and self._packed is not None
        self._is_direct &= set(self._free) <= set(signature.arguments)
        if self._is_direct:
            self._call = [self._tensors.get(i) for i in signature.arguments] + self._packed_tensors
            self._slots = [
                (
                    signature.arguments.index(i),
                    math.prod(p.shape) * ex.bytes_of(p.dtype),
                    p.is_output,
                )
                for i, p in zip(self._free, free, strict=True)
            ]

    @classmethod
    def of(cls, task: Task, program: Program, cpu: Cpu) -> Kernel:
        outputs, constants = task.outputs, task.constant_positions
        parameters = [
            Parameter(
                str(param.name),
                [n.value if isinstance(n, tirx.IntImm) else str(n) for n in param.ty.shape],
                ex.buffer_dtype(param),
                position in outputs,
                position in constants,
            )
            for position, param in enumerate(task.func.params)
        ]
        shapes = program.arguments, program.pack_arguments, program.packed
        signature = Signature(parameters, *shapes, cpu.threads, program.script())
        return cls(build(program.module(), cpu), signature, cpu)

    def __call__(self, *given: Any) -> None:
        use_threads(self._signature.threads)
        if self._is_direct and len(given) == len(self._slots) and self._call_directly(given):
            return
        parameters = self._signature.parameters
        if len(given) != len(self._free):
            names = ", ".join(parameters[i].name for i in self._free)
            raise InputError(f"the kernel got {len(given)} arguments; pass {names}.")
        sizes: dict[str, int] = {}
        for position, array in self._bound.items():
            if array is not None:
                parameters[position].view(array, sizes)
        views = {i: parameters[i].view(a, sizes) for i, a in zip(self._free, given, strict=True)}
        usable = {i: self._usable(i, views) for i in views}
        tensors = self._tensors | {i: arrays.as_tensor(array) for i, array in usable.items()}
        packed = self._packed_tensors
        if self._packed is None:
            packed = [arrays.as_tensor(array) for array in self._pack(tensors)]
        self._main(*(tensors[i] for i in self._signature.arguments), *packed)
        for position, array in usable.items():
            if parameters[position].is_output and array is not views[position]:
                views[position][...] = array

    def _call_directly(self, given: Sequence[Any]) -> bool:
        """Run on aligned TVM tensors that do not overlap. False if they need more care."""
        call, spans = self._call.copy(), []  # type: ignore[var-annotated]
        for tensor, (slot, size, is_output) in zip(given, self._slots, strict=True):
            if type(tensor) is not _Tensor or (start := tensor.data_ptr()) % arrays.ALIGNMENT_BYTES:
                return False
            for other_start, other_end, other_is_output in spans:
                if (
                    start < other_end
                    and other_start < start + size
                    and (is_output or other_is_output)
                ):
                    return False
            spans.append((start, start + size, is_output))
            call[slot] = tensor
        try:
            self._main(*call)
        except (TypeError, ValueError):  # TVM checks shapes and types before it runs anything
            return False
        return True

    def _usable(self, position: int, views: Mapping[int, np.ndarray]) -> np.ndarray:
        array = views[position]
        others = (other for i, other in views.items() if i != position)
        is_output = self._signature.parameters[position].is_output
        overlaps = is_output and any(np.may_share_memory(array, other) for other in others)
        return array if arrays.is_usable(array) and not overlaps else arrays.aligned_copy(array)

    def _pack(self, tensors: Mapping[int, Any]) -> list[np.ndarray]:
        packed = [arrays.empty(shape, dtype) for shape, dtype in self._signature.packed]
        use_threads(self._signature.threads)
        constants = (tensors[i] for i in self._signature.pack_arguments)
        self._module["pack"](*constants, *map(arrays.as_tensor, packed))
        return packed

    def bind(self, /, *positional: Any, **named: Any) -> Kernel:
        """A kernel that holds a packed copy of these constants, and takes the other arguments.

        Positional constants go in parameter order.
        """
        signature = self._signature
        parameters = signature.parameters
        unbound = [i for i in self._free if parameters[i].is_constant]
        names = [parameters[i].name for i in unbound]
        offer = (
            f"the unbound constants are {', '.join(names)}"
            if names
            else (
                "it has no unbound constants: tune a Task(func, constants=...) that declares them"
            )
        )
        if len(positional) > len(unbound):
            raise InputError(f"bind got {len(positional)} arrays; {offer}.")
        given = dict(zip(unbound, positional, strict=False))
        for name, array in named.items():
            if names.count(name) > 1:
                raise InputError(f"several constants are named {name}; bind them by position.")
            if name not in names or unbound[names.index(name)] in given:
                raise InputError(f"the kernel cannot bind {name}; {offer}.")
            given[unbound[names.index(name)]] = array
        copies = {i: arrays.aligned_copy(parameters[i].view(a, {})) for i, a in given.items()}
        bound: dict[int, np.ndarray | None] = self._bound | copies
        packed = self._packed
        if packed is None and set(signature.pack_arguments) <= set(bound):
            packed = self._pack(self._tensors | {i: arrays.as_tensor(a) for i, a in copies.items()})
        if packed is not None:
            bound = {i: array if i in signature.arguments else None for i, array in bound.items()}
        return Kernel(self._module, signature, self._cpu, bound, packed)

    def script(self) -> str:
        """The scheduled program as TVMScript."""
        return self._signature.script

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a shared library for `tuner.load`, with whatever is bound."""
        if not self._module.is_compilation_exportable():
            raise InputError("this kernel came from tuner.load; copy the file that it came from.")
        kept = {i: array for i, array in self._bound.items() if array is not None}
        manifest = {
            "kind": "kernel",
            "signature": dataclasses.asdict(self._signature),
            "bound": list(self._bound),
            "kept": list(kept),
            "is_packed": self._packed is not None,
        }
        library.export(
            self._module, path, manifest, self._cpu, [*kept.values(), *(self._packed or ())]
        )

    @classmethod
    def restore(
        cls, module: tvm.runtime.Module, manifest: Mapping[str, Any], stored: Sequence[np.ndarray]
    ) -> Kernel:
        fields = manifest["signature"]
        parameters = [Parameter(**parameter) for parameter in fields["parameters"]]
        signature = Signature(**fields | {"parameters": parameters})
        kept = dict(zip(manifest["kept"], stored, strict=False))
        bound = {position: kept.get(position) for position in manifest["bound"]}
        packed = stored[len(kept) :] if manifest["is_packed"] else None
        return cls(module, signature, detect(signature.threads), bound, packed)
