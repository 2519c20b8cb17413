"""A compiled network."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tuner.errors import InputError
from tuner.runtime import arrays
from tuner.runtime.library import NOT_READ, Function, Library
from tuner.runtime.profile import LayerTime, Profile

Export = Callable[[str | os.PathLike[str]], None]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class Model:
    """Made by `compile_model` or `load`. Call it with its inputs by name to get a list of arrays.

    Its memory is planned, so a call allocates only the outputs. Threads may share a model: their
    calls run side by side, each in an arena of its own.
    """

    def __init__(
        self,
        manifest: Mapping[str, Any],
        function: Function | str,
        threads: int,
        export: Export | None = None,
    ) -> None:
        """In place of a `function`, a model that cannot run here has the reason."""
        self._manifest, self.threads, self._export = manifest, threads, export
        self._inputs, self._outputs = (
            [(port["name"], TensorSpec(tuple(port["shape"]), port["dtype"])) for port in ports]
            for ports in (manifest["inputs"], manifest["outputs"])
        )
        self._input_types = {n: (s.shape, arrays.numpy_dtype(s.dtype)) for n, s in self._inputs}
        self._output_types = [(s.shape, arrays.numpy_dtype(s.dtype)) for _, s in self._outputs]
        self._code: Any = function
        if not isinstance(function, str):
            self._code = function, function.direct([None] * len(self._inputs + self._outputs))

    @classmethod
    def from_library(
        cls, library: Library, manifest: Mapping[str, Any], export: Export | None = None
    ) -> Model:
        return cls(manifest, library.function(0), library.threads, export)

    def __repr__(self) -> str:
        layers = len(self._manifest["layers"])
        return f"Model({self._signature()}; {layers} layers, {self.threads} threads)"

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return dict(self._outputs)

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list[np.ndarray]:
        function, direct = self._runnable()
        given, outputs = self._checked(inputs, named), self._new_outputs()
        if (status := direct((*given, *outputs))) == NOT_READ:
            function([*given, *outputs])
        elif status:
            function.raise_for(status)
        return outputs

    def profile(self, inputs: Mapping[str, Any] | None = None, repeats: int = 20) -> Profile:
        """Each layer's median time over `repeats` calls, by default on random inputs."""
        if repeats < 1:
            raise InputError(f"repeats is {repeats!r}; use a whole number of 1 or more.")
        function, _ = self._runnable()
        given = self._checked(self._random_inputs() if inputs is None else inputs, {})
        tensors = [*given, *self._new_outputs()]
        calls_s = np.empty((1 + repeats, self._manifest["steps"]))
        for step_seconds in calls_s:
            function(tensors, step_seconds)
        steps_s = np.median(calls_s[1:], axis=0).tolist()  # the first call warms up
        return Profile(
            tuple(
                LayerTime(layer["name"], layer["task"], layer["flops"], steps_s[layer["step"]])
                for layer in self._manifest["layers"]
            )
        )

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one shared library, weights included, for `tuner.load` and for C."""
        if self._export is None:
            raise InputError("this model was loaded from a file, or is closed; copy its file.")
        self._export(path)

    def close(self) -> None:
        """Unload the library, and end its threads, once the calls under way have returned."""
        self._code, self._export = "the model is closed; load or compile it again.", None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runnable(self) -> tuple[Function, Callable[[tuple[Any, ...]], int]]:
        if isinstance(code := self._code, str):
            raise InputError(code)
        return code

    def _new_outputs(self) -> list[np.ndarray]:
        return [arrays.empty(shape, dtype) for shape, dtype in self._output_types]

    def _checked(self, inputs: Any, named: Mapping[str, Any]) -> list[np.ndarray]:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise InputError(f"give the inputs by name; the model takes {self._signature()}.")
        given, wanted = {**(inputs or {}), **named}, self._input_types
        if given.keys() != wanted.keys():
            unknown = [f"there is no input {name!r}" for name in given if name not in wanted]
            missing = [f"input {name!r} is missing" for name in wanted if name not in given]
            raise InputError(f"{(unknown + missing)[0]}; the model takes {self._signature()}.")
        return [self._fitting(name, given[name]) for name in wanted]

    def _fitting(self, name: str, value: Any) -> np.ndarray:
        try:
            array = arrays.as_numpy(value) if hasattr(value, "__dlpack__") else np.asarray(value)
        except (TypeError, ValueError, BufferError, RuntimeError):
            raise InputError(
                f"input {name!r} is a {type(value).__name__} that cannot be read; "
                "pass a NumPy or DLPack array on the CPU."
            ) from None
        if (array.shape, array.dtype) != self._input_types[name]:
            raise InputError(
                f"input {name!r} is {array.dtype} {array.shape}; "
                f"the model expects {self.inputs[name]}."
            )
        return arrays.dense(array)

    def _signature(self) -> str:
        return ", ".join(f"{name}: {spec}" for name, spec in self._inputs) or "no inputs"

    def _random_inputs(self) -> dict[str, np.ndarray]:
        rng, drawn = np.random.default_rng(0), {}
        for port in self._manifest["inputs"]:
            shape, dtype = self._input_types[port["name"]]
            if port["index_extent"] is not None:
                values: Any = rng.integers(port["index_extent"], size=shape)
            else:  # ones suit masks, lengths and divisors
                values = rng.uniform(-1, 1, shape) if "float" in dtype.name else np.ones(shape)
            drawn[port["name"]] = np.asarray(values, dtype)
        return drawn
