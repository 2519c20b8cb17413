"""The CPUs and the memory that this process may use. Every thread count is decided here."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tuner.errors import InputError

_ROOT = Path("/")
_MOST_THREADS = 4096  # as in c/api.c


def physical_core(cpu: int) -> int:
    """The core under a CPU, known by the lowest of its hardware threads."""
    siblings = _read(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(re.split("[,-]", siblings)[0]) if siblings else cpu


def cores() -> list[int]:
    """One CPU for each physical core within the affinity mask and the cgroups' quotas."""
    by_core: dict[int, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        by_core.setdefault(physical_core(cpu), cpu)
    return list(by_core.values())[: _quota_cpus()]


def usable_cpus() -> list[int]:
    """The CPUs that this process may use, one of each physical core first."""
    physical = cores()
    return physical + sorted(os.sched_getaffinity(0) - set(physical))


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
        raise InputError(f"threads is {threads!r}; use a whole number of 1 or more.")
    if threads and threads > _MOST_THREADS:
        raise InputError(f"threads is {threads}; use at most {_MOST_THREADS}.")
    return threads and int(threads)


def tuning_threads(threads: int | None) -> int:
    """The threads to tune and compile for: as asked, or one for each core."""
    return checked_threads(threads) or len(cores())


def serving_threads(threads: int | None, tuned: int) -> int:
    """The threads to run on: as asked, or as tuned within what the process may use."""
    return checked_threads(threads) or min(tuned, len(usable_cpus()), _quota_cpus() or tuned)


def size_tvm_pool(threads: int) -> None:
    """For code that runs on TVM's own threads, which read these when they first start."""
    os.environ.setdefault("TVM_NUM_THREADS", str(threads))  # or it takes half the CPUs
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "2000")  # or a busy core holds up the exit


def memory_limit_bytes() -> int:
    """The machine's memory, or the tightest limit of this process's cgroups."""
    limits = [
        _read(folder / name)
        for folder in _cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def _quota_cpus() -> int | None:
    counts = []
    for folder in _cgroups("cpu"):
        version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(folder / "cpu.max").split() or version_1
        if quota.isdigit():
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since each one's limit holds."""
    own = {}  # by controller; version 2 has one group for all, under no name
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split()[0], system.split()[-1].split(",")
        name = {"cgroup2": "", "cgroup": controller if controller in options else None}.get(kind)
        if name in own:
            # A container mounts only its own part of the hierarchy.
            mounted, point = map(_unescaped, mount.split()[3:5])
            is_inside = own[name].is_relative_to(mounted)
            below = own[name].relative_to(mounted) if is_inside else Path()
            yield from (_ROOT / point.lstrip("/") / part for part in (below, *below.parents))


def _unescaped(path: str) -> str:
    """The table of mounts spells spaces and backslashes in octal. systemd's names have those."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(path: Path) -> str:
    return path.read_text(errors="replace").strip() if os.access(path, os.R_OK) else ""
