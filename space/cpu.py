"""The CPU that a space is made for. Every size in a sketch comes from here."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import tvm
from tvm.target import codegen

_SYSFS = Path("/sys/devices/system/cpu")
# Virtual machines may hide their caches. These sizes are on the small side of current cores.
_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}
# The features that LLVM generates instructions for. The rest are for systems code or are hints.
_INSTRUCTION_SETS = (
    *("avx", "sse", "ssse", "fma", "f16c", "bmi", "lzcnt", "popcnt", "movbe", "gfni"),
    *("neon", "dotprod", "i8mm", "sve", "bf16", "fullfp16"),
)
FMA_CYCLES = 4  # this defines the cycle, so that no clock has to be known


class Rates(NamedTuple):
    """What each core does in a cycle while all of a kernel's threads do the same.

    The defaults, for a CPU that is not at hand, are those of a usual server core.
    """

    multiplies: float = 2  # FMAs on full-width vectors
    additions: float = 3  # of integer vectors, which more units can take
    loads: float = 2  # of full-width vectors, from the L1
    stores: float = 1
    l2_bytes: float = 32
    l3_bytes: float = 12
    memory_bytes: float = 5
    launch_cycles: float = 2000  # not a rate: to start the other threads and wait for them


@dataclass(frozen=True)
class Cpu:
    """A processor as LLVM names it, and how many of its cores a kernel may use."""

    name: str
    triple: str
    features: frozenset[str]
    threads: int
    l1_bytes: int = _USUAL_CACHE_BYTES[1]
    l2_bytes: int = _USUAL_CACHE_BYTES[2]
    l3_bytes: int = _USUAL_CACHE_BYTES[3]
    hidden: tuple[str, ...] = ()  # features of the model that this machine does not offer
    added: tuple[str, ...] = ()  # and those that it offers beyond the model's
    # Only the cost model reads these. A space must be the same whatever was measured.
    rates: Rates = field(default=Rates(), compare=False)

    @classmethod
    def named(cls, name: str, triple: str = "x86_64-linux-gnu", threads: int = 1) -> Cpu:
        """Describe a CPU other than this one, to cross-compile for it."""
        return cls(name, triple, _model_features(name, triple), threads)

    @functools.cached_property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features:
            return 64
        return 32 if "avx" in self.features else 16

    @functools.cached_property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.features & {"avx512f", "neon"} else 16

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def instruction_sets(self) -> set[str]:
        return _instruction_sets(self.features)

    def lacks(self, features: Iterable[str]) -> list[str]:
        """Those of `features` that compiled code may use, and that this CPU does not have."""
        return sorted(_instruction_sets(features) - self.features)

    def runs_code_for(self, other: Cpu) -> bool:
        return self.architecture == other.architecture and not self.lacks(other.features)

    def target(self, opt_level: int = 2) -> tvm.target.Target:
        """The sketches unroll what should be. Level 3 unrolls more, and only takes longer."""
        options = {"kind": "llvm", "mcpu": self.name, "mtriple": self.triple}
        changes = [*(f"-{name}" for name in self.hidden), *(f"+{name}" for name in self.added)]
        own = {"opt-level": opt_level, "num-cores": self.threads}
        return tvm.target.Target(options | own | ({"mattr": changes} if changes else {}))

    def machine_key(self, cache: str) -> str:
        """The name under which timings on this CPU are stored."""
        digest = hashlib.sha256(",".join(sorted(self.features)).encode()).hexdigest()
        return f"{self.name}-{digest[:8]}/{self.threads}t/{cache}"

    def machine_keys(self, cache: str) -> list[str]:
        """That name, and then release 0.1's, which knew only the features of the model."""
        as_model = replace(self, features=self.features - set(self.added))
        return list(dict.fromkeys(cpu.machine_key(cache) for cpu in (self, as_model)))


def detect(threads: int) -> Cpu:
    """This machine's CPU, for kernels on that many threads."""
    return replace(_host(), threads=threads)


@functools.cache
def _host() -> Cpu:
    name, triple = str(codegen.llvm_get_system_cpu()), str(codegen.llvm_get_system_triple())
    probed = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return _described(name, triple, {str(feature): bool(has) for feature, has in probed.items()})


def _described(name: str, triple: str, offered: Mapping[str, bool]) -> Cpu:
    """A virtual machine may hide features of its model, or pose as an older or unknown one."""
    model = _model_features(name, triple)
    hidden = tuple(sorted(feature for feature in model if offered.get(feature) is False))
    added = tuple(sorted(_instruction_sets(filter(offered.get, offered)) - model))
    features = (model - set(hidden)) | set(added)
    caches = dict(_USUAL_CACHE_BYTES)
    for cache in _SYSFS.glob("cpu0/cache/index*"):
        if _read(cache / "type") != "Instruction" and (size := _read(cache / "size")):
            caches[int(_read(cache / "level"))] = int(size.removesuffix("K")) << 10
    return Cpu(name, triple, features, 1, caches[1], caches[2], caches[3], hidden, added)


def _instruction_sets(features: Iterable[str]) -> set[str]:
    return {name for name in features if name.startswith(_INSTRUCTION_SETS) and "-" not in name}


def _model_features(name: str, triple: str) -> frozenset[str]:
    target = tvm.target.Target({"kind": "llvm", "mcpu": name, "mtriple": triple})
    return frozenset(map(str, codegen.llvm_get_cpu_features(target)))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
