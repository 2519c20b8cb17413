"""A compiled network."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm

from space.cpu import Cpu
from tuner.errors import InputError
from tuner.model.memory import new_block, view
from tuner.model.profile import LayerTime, Profile
from tuner.runtime import library as libraries
from tuner.runtime.arrays import as_numpy, as_tensor
from tuner.runtime.threads import use_threads

MANIFEST_FORMAT = 1


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


@dataclass(frozen=True)
class _Port:
    """An input or an output, at its place in the model's memory."""

    name: str
    array: np.ndarray
    index_extent: int | None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.array.shape, str(self.array.dtype))


class Model:
    """Made by `compile_model` or `load`. Call it with its inputs by name to get a list of arrays.

    Its memory is planned, so a call allocates only the outputs. Threads may share a model; their
    calls take turns.
    """

    def __init__(
        self,
        library: tvm.runtime.Module,
        manifest: dict[str, Any],
        weights: np.ndarray,
        cpu: Cpu | None = None,
    ) -> None:
        self._library, self._manifest, self._weights, self._cpu = library, manifest, weights, cpu
        self.threads: int = manifest["threads"]
        blocks = {"arena": new_block(manifest["arena_bytes"]), "weights": weights}

        def port(entry: dict[str, Any]) -> _Port:
            block = blocks[entry["block"]]
            array = view(block, entry["offset_bytes"], tuple(entry["shape"]), entry["dtype"])
            return _Port(entry["name"], array, entry.get("index_extent"))

        self._inputs = {entry["name"]: port(entry) for entry in manifest["inputs"]}
        self._outputs = [port(entry) for entry in manifest["outputs"]]
        self._memory = [as_tensor(block) for block in blocks.values()]
        self._steps = len(manifest["layers"])
        self._run = library["run"]
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({self._signature()}; {self._steps} layers, {self.threads} threads)"

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: port.spec for name, port in self._inputs.items()}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {port.name: port.spec for port in self._outputs}

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list[np.ndarray]:
        arrays = self._checked(inputs, named)
        with self._lock:
            self._feed(arrays)
            self._run(*self._memory, 0, self._steps)
            return [port.array.copy() for port in self._outputs]

    def profile(self, inputs: Mapping[str, Any] | None = None, repeats: int = 20) -> Profile:
        """Each layer's median time over `repeats` passes, by default on random inputs.

        The layers run in order, so each finds the caches as it does in a call.
        """
        if repeats < 1:
            raise InputError(f"repeats is {repeats!r}; use a whole number of 1 or more.")
        arrays = self._checked(self._random_inputs() if inputs is None else inputs, {})
        stamps_s = np.empty((1 + repeats, 1 + self._steps))
        with self._lock:
            for stamps in stamps_s:
                self._feed(arrays)
                stamps[0] = time.perf_counter()
                for step in range(self._steps):
                    self._run(*self._memory, step, step + 1)
                    stamps[step + 1] = time.perf_counter()
        latencies_s = np.median(np.diff(stamps_s[1:]), axis=0).tolist()  # the first pass warms up
        layers = zip(self._manifest["layers"], latencies_s, strict=True)
        return Profile(tuple(LayerTime(name, task, flops, s) for (name, task, flops), s in layers))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes one shared library, weights included, for `tuner.load`. Needs a C linker."""
        if self._cpu is None:
            raise InputError("this model was loaded from a file; copy that file instead.")
        libraries.export(self._library, path, self._manifest, self._cpu, [self._weights])

    def _feed(self, arrays: Mapping[str, np.ndarray]) -> None:
        use_threads(self.threads)
        for name, array in arrays.items():
            self._inputs[name].array[...] = array

    def _checked(self, inputs: Any, named: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise InputError(f"give the inputs by name; the model takes {self._signature()}.")
        given = {**(inputs or {}), **named}
        if given.keys() != self._inputs.keys():
            unknown = [f"there is no input {name!r}" for name in given if name not in self._inputs]
            missing = [f"input {name!r} is missing" for name in self._inputs if name not in given]
            raise InputError(f"{(unknown + missing)[0]}; the model takes {self._signature()}.")
        return {name: _fitting(value, self._inputs[name]) for name, value in given.items()}

    def _signature(self) -> str:
        return ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items()) or "no inputs"

    def _random_inputs(self) -> dict[str, np.ndarray]:
        rng, arrays = np.random.default_rng(0), {}
        for name, port in self._inputs.items():
            shape, dtype = port.spec
            if port.index_extent is not None:
                values: Any = rng.integers(port.index_extent, size=shape)
            else:  # ones suit masks, lengths and divisors
                values = rng.uniform(-1, 1, shape) if "float" in dtype else np.ones(shape)
            arrays[name] = np.asarray(values, port.array.dtype)
        return arrays


def load_model(
    library: tvm.runtime.Module, manifest: dict[str, Any], arrays: Sequence[np.ndarray]
) -> Model:
    """The model in a library that `Model.export` wrote."""
    if (found := manifest.get("model_format")) != MANIFEST_FORMAT:
        raise InputError(
            f"the model has format {found}, and this version reads {MANIFEST_FORMAT}; "
            "compile it again."
        )
    return Model(library, manifest, arrays[0])


def _fitting(value: Any, port: _Port) -> np.ndarray:
    array = as_numpy(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    if (array.shape, array.dtype) != (port.array.shape, port.array.dtype):
        raise InputError(
            f"input {port.name!r} is {array.dtype} {array.shape}; the model expects {port.spec}."
        )
    if (extent := port.index_extent) is not None and array.size:
        for index in (array.min(), array.max()):
            if not -extent <= int(index) < extent:
                raise InputError(
                    f"input {port.name!r} holds {index}, but indexes a table of {extent} rows; "
                    f"use values from 0 to {extent - 1}."
                )
    return array
