"""A library's plans as C, in the structures of tuner/runtime/c/internal.h."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm import tirx

from space.analysis import expressions as ex
from space.code import Code
from space.cpu import Cpu
from tuner.errors import InputError
from tuner.model.plan import Plan, Port, Step
from tuner.runtime.arrays import DTYPE_NUMBERS

# Compiles a function for a CPU, and gives its symbol. The flag says that it runs only once.
Compile = Callable[[tirx.PrimFunc, Cpu, bool], str]

_MOST_EXTENT = 2**31 - 1


def source(
    targets: Mapping[Cpu, Sequence[Plan]], threads: int, refusal: str | None, compile_: Compile
) -> str:
    declared: set[str] = set()

    def symbol(kernel: tirx.PrimFunc | str, cpu: Cpu, runs_once: bool = False) -> str:
        name = kernel if isinstance(kernel, str) else compile_(kernel, cpu, runs_once)
        declared.add(name)
        return name

    def step(step: Step, cpu: Cpu) -> str:
        places = (_struct(region.block, region.offset_bytes) for region in step.arguments)
        return _struct(
            _string(step.label),
            symbol(step.kernel, cpu, step.runs_once),
            _array("tensor_place", places),
            len(step.arguments),
            _array("int64_t", step.sizes or ()),
        )

    def plan(plan: Plan, cpu: Cpu) -> str:
        axes, fixed = _axes(plan.ports), _fixed_symbols(plan.ports)
        return _struct(
            _array("plan_port", (_port(port, fixed) for port in plan.ports)),
            len(plan.ports),
            _array("plan_axis", axes.values()),
            len(axes),
            symbol(_extents_function(plan.ports, list(axes)), cpu, True) if axes else "NULL",
            _array("plan_step", (step(each, cpu) for each in plan.steps)),
            len(plan.steps),
            plan.arena_bytes,
        )

    rows = [
        _struct(
            _string(cpu.name),
            _array("char *const", [*map(_string, sorted(cpu.features)), "NULL"]),
            _array("plan", (plan(each, cpu) for each in plans)),
        )
        for cpu, plans in targets.items()
    ]
    why_not = _string(refusal) if refusal else "NULL"
    fields = _array("target", rows), len(rows), threads, why_not, "tuner_weights", "tuner_last_byte"
    lines = [
        '#include "internal.h"',
        *(f"kernel_function {name};" for name in sorted(declared)),
        "extern const char tuner_weights[], tuner_last_byte[];",
        f"const library tuner_library = {_struct(*fields)};",
    ]
    return "\n".join(lines) + "\n"


def _fixed_symbols(ports: Sequence[Port]) -> dict[ex.Var, int]:
    return {
        extent: size
        for port in ports
        if port.bound
        for extent, size in zip(port.shape, port.bound.shape, strict=True)
        if isinstance(extent, tirx.Var)
    }


def _port(port: Port, fixed: Mapping[ex.Var, int]) -> str:
    if port.dtype not in DTYPE_NUMBERS:
        raise InputError(
            f"{port.name} holds {port.dtype}; use one of {', '.join(sorted(DTYPE_NUMBERS))}."
        )
    shape = port.bound.shape if port.bound else port.shape
    limits = (
        _array("int64_t", (n if isinstance(n, int) else fixed.get(n, limit) for n in shape))
        for limit in (0, _MOST_EXTENT)
    )
    spec = _struct(_string(port.name), DTYPE_NUMBERS[port.dtype], len(port.shape), *limits)
    if port.bound:
        return _struct(spec, "BOUND", port.bound.offset_bytes)
    return _struct(spec, "OUTPUT" if port.is_output else "INPUT")


def _axes(ports: Sequence[Port]) -> dict[ex.Var, str]:
    """Each symbol in order of appearance, as kernels take them, and the port that gives it."""
    extents = [n for port in ports for n in port.shape if not isinstance(n, int)]
    axes = {}
    for symbol in dict.fromkeys(ex.find(extents, tirx.Var)):
        *_, index, dimension = min(
            (port.bound is None, port.is_output, index, dimension)
            for index, port in enumerate(ports)
            for dimension, extent in enumerate(port.shape)
            if symbol.same_as(extent)
        )
        axes[symbol] = _struct(_string(symbol.name), 0, _MOST_EXTENT, index, dimension)
    return axes


def _extents_function(ports: Sequence[Port], symbols: Sequence[ex.Var]) -> tirx.PrimFunc:
    extents = [ex.cast("int64", ex.index(n)) for port in ports for n in port.shape]
    code, out = Code(), ex.new_buffer("extents", [len(extents)], "int64")
    for number, extent in enumerate(extents):
        code.store(ex.load(out, [number]), extent)
    return tirx.PrimFunc([out], code.body()).with_attr("sizes", list(symbols))


def _struct(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(element: str, items: Iterable[object]) -> str:
    listed = ",\n".join(map(str, items))
    return f"(const {element}[]){{{listed}}}" if listed else "NULL"


def _string(text: str) -> str:
    """Names come from users' files, so all but letters and digits is spelled in octal."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in data) + '"'
