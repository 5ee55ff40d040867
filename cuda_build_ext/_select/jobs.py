"""Share the CPUs and memory between ninja's jobs and nvcc's threads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .._model.toolchain import Resources

# What one compiler pass over torch's headers can take: whole, and shortened.
WHOLE_PASS = 3 * 1024**3
SHORT_PASS = 3 * 1024**3 // 2
# About what a compiler can add between two looks at the free memory.
RESERVE_PER_JOB = 128 * 1024**2


@dataclass(frozen=True)
class Budget:
    resources: Resources
    jobs: int | None = None  # the user's overrides
    threads: int | None = None

    def slots(self, memory_per_pass: int = WHOLE_PASS) -> int:
        """How many compiler passes may run at once."""
        return max(1, min(self.resources.cpus, self.resources.memory // memory_per_pass))

    def halved(self) -> Budget:
        """For the rest of a build in which memory ran out."""
        return replace(self, jobs=max(1, (self.jobs or self.slots()) // 2))

    def nvcc_threads(self, files: int, targets: int) -> int:
        """For one plain nvcc, when `files` sources are to be compiled."""
        if self.threads:
            return self.threads
        # A low MAX_JOBS is how people rein a build in, so it bounds the threads too.
        slots = min(self.slots(), self.jobs or self.slots())
        return max(1, min(targets, slots // max(files, 1)))

    def ninja_jobs(self, whole_passes: list[int]) -> int:
        """`whole_passes` has the number of threads of each plain compile."""
        if self.jobs:
            return self.jobs
        slots = self.slots(WHOLE_PASS if whole_passes else SHORT_PASS)
        # The most jobs that stay within the slots even when the widest ones meet.
        jobs = 0
        for threads in sorted(whole_passes, reverse=True):
            if threads > slots:
                return max(1, jobs)
            slots -= threads
            jobs += 1
        return jobs + slots
