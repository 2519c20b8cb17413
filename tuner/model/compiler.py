"""From an ONNX file or a Relax module, and a database, to a Model."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from space.cpu import Cpu, detect
from space.program import Program
from tasks.graph.extraction import tasks_by_result
from tasks.graph.graph import Graph
from tasks.graph.lowering import lower
from tasks.graph.onnx_source import Axes, OnnxSource, Shapes, read_onnx
from tasks.graph.samples import Sample
from tasks.task import Task
from tuner.errors import InputError
from tuner.measure import toolchain
from tuner.model.assembly import ProgramsByCpu, cut_contents, graph_contents
from tuner.model.linking import Contents, Objects
from tuner.model.programs import Location, choose_programs
from tuner.model.targets import NATIVE, target_cpus
from tuner.runtime import host
from tuner.runtime.library import Library
from tuner.runtime.model import Model

log = logging.getLogger("tuner")


def compile_model(
    source: str | os.PathLike[str] | tvm.IRModule,
    db: Location = "tuning.db",
    shapes: Shapes | None = None,
    threads: int | None = None,
    machine: str | None = None,
    exact: bool = False,
    *,
    axes: Axes | None = None,
    samples: Any = None,
    fallback: bool = True,
    targets: Iterable[str] = (NATIVE,),
) -> Model:
    """Builds an ONNX file, or a Relax module's `main`, from the best records in `db`.

    `axes` and `shapes` fix the ONNX inputs that have dynamic axes, as they did for tuning. A kernel
    without a record gets the search's first pick, and a warning names it. The library has code for
    each of `targets`, and picks one when it is loaded.

    An ONNX model is compared with ONNX Runtime, on `samples` or else on drawn inputs. Nodes that
    disagree or do not compile run in ONNX Runtime; without `fallback`, they are refused.
    """
    compiler = Compiler(db, threads, machine, exact, targets)
    if isinstance(source, str | os.PathLike):
        read = read_onnx(source, shapes, axes=axes, samples=samples, fallback=fallback)
        return compiler.compile_onnx(read).model
    if not isinstance(source, tvm.IRModule):
        raise InputError(
            f"source is a {type(source).__name__}; pass an ONNX file's path or a Relax IRModule."
        )
    if shapes or axes:
        raise InputError(
            f"{'shapes' if shapes else 'axes'} is for ONNX files; use "
            "relax.transform.BindSymbolicVars instead."
        )
    if samples is not None:
        raise InputError("samples is for ONNX files, which can be checked on them; leave it out.")
    return compiler.compile_relax(source)


@dataclass(frozen=True)
class Compiled:
    model: Model
    source: OnnxSource  # with the nodes that failed the check among those that fall back
    checked_on: Sample | None  # one set of inputs; None if the model is unchecked
    runs_here: bool


class Compiler:
    """Making one checks the options, so that a command can do that before it tunes."""

    def __init__(
        self,
        db: Location,
        threads: int | None,
        machine: str | None,
        exact: bool,
        targets: Iterable[str],
    ) -> None:
        self._cpus = target_cpus(targets, host.tuning_threads(threads))
        if machine is not None and len(self._cpus) > 1:
            raise InputError("machine names the records of one CPU; give it with one target.")
        toolchain.compiler(self._cpus[0].architecture)  # to say at once if there is none
        self._choose = functools.partial(
            choose_programs, db=db, threads=threads, machine=machine, exact=exact
        )
        self._chosen: dict[Cpu, dict[str, Program]] = {}
        self._objects = Objects()
        # The one whose code the library picks on this machine.
        self._local_cpu = next(filter(detect(1).runs_code_for, self._cpus), None)

    def compile_relax(self, mod: tvm.IRModule) -> Model:
        if "main" not in mod or not isinstance(mod["main"], relax.Function):
            raise InputError("the module has no Relax function 'main'; give the network that name.")
        graph = lower(Graph.from_function(mod["main"], mod))
        tasks = tasks_by_result(graph)
        programs = self._programs(list(tasks.values()))
        contents = graph_contents(graph, (), tasks, programs, self._objects)
        return self._model(contents, contents.load() if self._local_cpu else None)

    def compile_onnx(self, source: OnnxSource) -> Compiled:
        """Builds and checks, until every node that disagrees has fallen back."""
        from tasks.graph.pieces import listed  # these need the optional onnx package
        from tuner.model.check import Check
        from tuner.model.trial_builds import TrialBuilder

        check = Check(source)
        while True:
            tasks = [task for piece in source.cut.pieces for task in piece.tasks.values()]
            programs = self._programs(tasks, source.path)
            contents = cut_contents(source.cut, programs, self._objects)
            library = contents.load() if self._local_cpu else None
            cpu = self._local_cpu or detect(self._cpus[0].threads)
            builder = TrialBuilder(cpu, programs.get(cpu, {}), self._objects)
            if not (faults := check.faults(source.cut, builder, contents, library)):
                break
            source = source.without(faults)
            log.warning("%s, %s; ONNX Runtime runs this instead.", source.path, listed(faults))
        model = self._model(contents, library)
        return Compiled(model, source, check.example, runs_here=library is not None)

    def _programs(self, tasks: Sequence[Task], path: Location | None = None) -> ProgramsByCpu:
        """Only the first call warns. Later ones meet kernels that no tuning could have seen."""
        is_first = not self._chosen
        for cpu in self._cpus:
            known = self._chosen.get(cpu, {})
            new = [task for task in tasks if task.key not in known]
            self._chosen[cpu] = known | self._choose(new, cpu=cpu, path=path, warns=is_first)
        return self._chosen

    def _model(self, contents: Contents, library: Library | None) -> Model:
        if library is not None:
            return Model.from_library(library, contents.manifest, contents.export)
        names = ", ".join(cpu.name for cpu in self._cpus)
        reason = f"the model is compiled for {names}, which this CPU cannot run; export it."
        return Model(contents.manifest, reason, self._cpus[0].threads, contents.export)
