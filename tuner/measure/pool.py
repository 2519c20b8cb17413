"""Jobs on this machine: every core builds, and all stand still while one candidate is timed.

Stopping the other workers with a signal, and not waiting for their builds to end, keeps the cores
busy all the time that nothing is being timed.
"""

from __future__ import annotations

import signal
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from space.cpu import Cpu, cores, detect
from tuner.errors import InputError, RunnerError
from tuner.measure.child import Child
from tuner.measure.core_locks import CoreLocks
from tuner.measure.job import Job, Outcome, Status
from tuner.runtime.threads import usable_cpus

_MOST_WORKERS = 16  # beyond this, the timings that they wait for are the limit
_POLL_S = 0.1


@dataclass(frozen=True)
class Limits:
    start_s: float = 300  # with PyTorch installed, importing TVM can take a minute
    reference_s: float = 1800
    build_s: float = 60
    run_s: float = 5  # beyond a multiple of what the run should take
    memory_bytes: int = 2 << 30  # beyond a multiple of the task's arrays
    recycle_bytes: int = 900 << 20  # the JIT never frees all of its memory

    def seconds(self, phase: str, expected_s: float) -> float:
        fixed = {"starting": self.start_s, "reference": self.reference_s, "build": self.build_s}
        return fixed.get(phase, self.run_s + 20 * expected_s)


class LocalPool:
    """Make, use and close it on one thread: its children die when that thread ends."""

    def __init__(self, threads: int | None = None, limits: Limits = Limits()) -> None:
        cpus = usable_cpus()
        if threads is not None and threads > len(cpus):
            raise InputError(
                f"threads is {threads}, but only {len(cpus)} CPUs can be used here; use fewer."
            )
        self.cpu: Cpu = detect(threads)
        self._timing_cpus, self._limits = cpus[: self.cpu.threads], limits
        self._locks = CoreLocks(cpus)
        self._queue: list[Job] = []
        self._retried: set[Job] = set()
        self._done: list[tuple[Job, Outcome]] = []
        self._failed_starts = 0
        self.children = [Child(self._timing_cpus) for _ in cores()[:_MOST_WORKERS]]
        # The spare jobs let a worker pick one whose task it already knows.
        self.capacity = 2 * len(self.children)

    def submit(self, job: Job) -> None:
        self._queue.append(job)
        self._dispatch()

    def collect(self, timeout_s: float) -> list[tuple[Job, Outcome]]:
        ends = time.monotonic() + timeout_s
        while not self._done and time.monotonic() < ends:
            waiting = [child for child in self.children if child.phase == "waiting"]
            if waiting:
                self._time_alone(waiting[0])
            else:
                self._give_way()
                self._listen(self.children, min(_POLL_S, ends - time.monotonic()))
            self._dispatch()
        done, self._done = self._done, []
        return done

    def close(self) -> None:
        for child in self.children:
            child.kill()
        self._locks.close()

    def _dispatch(self) -> None:
        for child in self.children:
            if child.phase == "idle" and self._queue:
                job = max(self._queue, key=lambda job: self._liking(child, job))
                self._queue.remove(job)
                self._share_cores()
                child.job, child.phase, child.running_s = job, "build", 0
                child.knows.add(job.spec.key)
                child.resting_bytes = child.memory_bytes()
                self._send(child, job)
        if all(child.phase == "idle" for child in self.children):
            self._locks.release()
        else:
            self._share_cores()

    def _share_cores(self) -> None:
        """Another tuner may be timing on them, so the children stand still during the wait."""
        if not self._locks.is_shared:
            for child in self.children:
                child.signal(signal.SIGSTOP)
            self._locks.share()
            for child in self.children:
                child.signal(signal.SIGCONT)

    def _give_way(self) -> None:
        """Let another tuner time now, and not after a build that may take a minute."""
        if self._locks.is_shared and self._locks.is_wanted():
            for child in self.children:
                child.signal(signal.SIGSTOP)
            self._locks.release()
            self._share_cores()

    def _liking(self, child: Child, job: Job) -> int:
        if job.spec.key in child.knows:
            return 2
        return int(not any(job.spec.key in other.knows for other in self.children))

    def _send(self, child: Child, message: object) -> None:
        try:
            child.connection.send(message)
        except OSError:
            self._bury(child)

    def _time_alone(self, child: Child) -> None:
        for other in self.children:
            if other is not child:
                other.signal(signal.SIGSTOP)
        self._locks.own()
        child.phase, child.running_s = "timing", 0
        self._send(child, "go")
        while child in self.children and child.phase == "timing":
            self._listen([child], _POLL_S)
        self._share_cores()

    def _listen(self, children: list[Child], timeout_s: float) -> None:
        started = time.monotonic()
        speaking = wait([child.connection for child in children], max(0, timeout_s))
        # Much more than the timeout means that the whole machine slept, or the tuner was suspended.
        passed_s = min(time.monotonic() - started, 2 * _POLL_S)
        for child in list(children):
            child.running_s += passed_s
            if child.connection in speaking:
                self._hear(child)
            elif child.phase not in ("idle", "waiting"):
                self._enforce_limits(child)

    def _hear(self, child: Child) -> None:
        try:
            child.phase, news = child.connection.recv()
        except (EOFError, OSError):
            self._bury(child)
            return
        child.running_s, self._failed_starts = 0, 0
        if child.phase != "idle":
            child.expected_s = news
        elif child.job is not None:
            # After a stray write, nothing in the child can be trusted.
            worn = (
                child.memory_bytes() > self._limits.recycle_bytes + 4 * child.job.spec.bytes_moved
            )
            self._finish(child, news)
            if worn or news.status in (Status.CRASHED, Status.OUT_OF_MEMORY):
                self._replace(child)

    def _enforce_limits(self, child: Child) -> None:
        limit_s = self._limits.seconds(child.phase, child.expected_s)
        if child.running_s > limit_s:
            self._fail(child, Status.TIMED_OUT, f"took more than {limit_s:.0f} s")
        elif child.job is not None and child.phase != "reference":
            limit_bytes = self._limits.memory_bytes + 16 * child.job.spec.bytes_moved
            if child.memory_bytes() - child.resting_bytes > limit_bytes:
                self._fail(child, Status.OUT_OF_MEMORY, f"used more than {limit_bytes >> 20} MiB")

    def _bury(self, child: Child) -> None:
        status, how = child.ending()
        from_outside = -status in (signal.SIGKILL, signal.SIGTERM)
        if from_outside and child.job is not None and child.job not in self._retried:
            self._retried.add(child.job)  # probably not the candidate's doing, so it runs again
            self._queue.insert(0, child.job)
            child.job = None
        in_build = child.phase == "build" and not from_outside
        self._fail(child, Status.BUILD_FAILED if in_build else Status.CRASHED, how)

    def _fail(self, child: Child, status: Status, what: str) -> None:
        self._failed_starts += child.phase == "starting"
        if self._failed_starts > 2 * len(self.children):
            raise RunnerError(f"a worker process cannot start: it {what}. Reinstall tensor-tuner.")
        if child.job is not None:
            status = Status.NO_REFERENCE if child.phase == "reference" else status
            self._finish(child, Outcome(status, f"the {child.phase} {what}"))
        self._replace(child)

    def _finish(self, child: Child, outcome: Outcome) -> None:
        assert child.job is not None
        # Workers build side by side, so each has only a share of the wall time.
        shares = {
            p: s if p == "timing" else s / len(self.children) for p, s in outcome.phases_s.items()
        }
        self._done.append((child.job, replace(outcome, phases_s=shares)))
        self._retried.discard(child.job)
        child.job = None

    def _replace(self, child: Child) -> None:
        child.kill()
        self.children[self.children.index(child)] = Child(self._timing_cpus)
