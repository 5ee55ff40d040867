"""Carry out a plan: take what the cache has, compile and link the rest, and publish each binary."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._environment import Environment
from .._errors import BuildError
from .._files import publish, temporary_directory
from .._plan.commands import BuildPlan, ExtensionPlan
from . import added_architectures, attempts, diagnostics, failures, long_builds
from .added_architectures import Trial
from .attempts import Attempt
from .cache_session import CacheSession
from .context import BuildContext
from .device_reports import DeviceReports
from .launcher import LauncherSession
from .pool import Building, Slot
from .repair_session import RepairSession
from .repairs.commands import repaired_link
from .repairs.table import Repair, repairs_named
from .scheduler.step import CompileSteps, Step, StepResult
from .state import ExtensionState, SourceState
from .strategy import PLAIN, CompileJob, CompileStrategy, Declined
from .summary import BuildSummary, nothing_to_verify, write_timeline
from .symbol_check import SymbolCheck


def execute(
    plan: BuildPlan, context: BuildContext, strategy: CompileStrategy, slot: Slot[Any]
) -> Building[BuildSummary]:
    """Build every extension of the plan. Raises `BuildError` if one fails that isn't optional."""
    started = time.monotonic()
    settings, reporter = context.settings, context.reporter
    scheduler, task = slot.pool.scheduler, slot.task
    with (
        failures.explaining_write_errors(),
        temporary_directory() as scratch,
        contextlib.ExitStack() as cleanup,
    ):
        cache = CacheSession(plan, context, scratch, slot.pool.cache)
        cleanup.callback(cache.close, settings.cache_size)
        task.root = plan.root
        task.variables = _worker_variables(plan, context.environment, scratch)
        cleanup.callback(scheduler.remove, task)
        timeline = settings.timeline
        if timeline:
            cleanup.callback(
                lambda: write_timeline(timeline, scheduler.steps_of(task), started, reporter)
            )
        build = _Build(plan, context, strategy, cache, slot)
        yield from build.run(scratch)
    if not plan.only_compiles:
        build.summary.log(time.monotonic() - started, reporter)
    # The wrong C++ ABI shows only in a linked binary, and changes the whole extension. So this is
    # a further build, where every other retry is an attempt at one source.
    if build.with_new_abi:
        second_plan = replace(plan, extensions=tuple(build.with_new_abi))
        build.summary.add((yield from execute(second_plan, context, strategy, slot)))
    return build.summary


def variables_for_workers(environment: Environment) -> dict[str, str]:
    """Return the environment variables that every build gives its workers and compilers."""
    # Compilers fault in gigabytes page by page, so ask for huge pages where there are any.
    return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **environment.for_compilers()}


def _worker_variables(plan: BuildPlan, environment: Environment, scratch: str) -> dict[str, str]:
    """Return those variables, with the ones for this build."""
    variables = variables_for_workers(environment)
    if plan.force:  # a launcher has a cache of its own, which must not answer either
        variables.update(SCCACHE_RECACHE="1", CCACHE_RECACHE="1")
    variables["TMPDIR"] = scratch
    return variables


class _Build:
    """Gives the scheduler its steps, and acts on each result."""

    def __init__(
        self,
        plan: BuildPlan,
        context: BuildContext,
        strategy: CompileStrategy,
        cache: CacheSession,
        slot: Slot[Any],
    ) -> None:
        self.summary = BuildSummary()
        self.with_new_abi: list[ExtensionPlan] = []  # to build in place of some that can't load
        self._plan = plan
        self._context = context
        self._reporter = context.reporter
        self._strategy = strategy
        self._cache = cache
        self._scheduler = slot.pool.scheduler
        self._task = slot.task
        self._launchers = LauncherSession(context.settings, context.environment, context.reporter)
        self._repairs = RepairSession(context)
        self._reports = DeviceReports(plan, context)
        self._extensions: dict[str, ExtensionState] = {}  # except those that have been dropped
        self._all_sources: list[SourceState] = []  # even those of dropped extensions
        self._owners: dict[Step, SourceState | ExtensionState] = {}
        self._held: list[SourceState] = []  # another build is doing their header work
        self._shown: set[str] = set()  # the diagnostics that have been printed

    def run(self, scratch: str) -> Building[None]:
        """Build in the directory `scratch`, and publish the binaries once all of them exist."""
        self._reports.check_settings()
        for number, extension in enumerate(self._plan.extensions):
            self._add_extension(extension, number, scratch)
        for source in self._all_sources:
            self._fetch_first_object(source)
        missing = self._unfinished_sources()
        if missing:
            self._launchers.connect(missing[0].extension.link.linker)
        self._held = list(filter(self._cache.awaits_prefix, missing))
        self._compile([source for source in missing if source not in self._held])
        self._require_something_to_verify()
        for state in self._extensions.values():
            self._fetch_or_link(state)
        while self._held or any(not step.result for step in self._scheduler.steps_of(self._task)):
            step = yield
            if step is None:
                self._on_tick()
            else:
                self._on_finished(step)
        self._launchers.finish()
        self._require_something_to_verify()  # some sources may have fallen back since
        if self._plan.only_compiles:
            self._publish_objects()
        else:
            self._check_and_publish()

    def _add_extension(self, extension: ExtensionPlan, number: int, scratch: str) -> None:
        state = ExtensionState(extension, os.path.join(scratch, f"binary{number}"))
        for position, command in enumerate(extension.compiles):
            directory = os.path.join(scratch, f"{number}-{position}")
            os.mkdir(directory)
            state.sources.append(SourceState(command, extension, directory))
        self._extensions[extension.name] = state
        self._all_sources += state.sources

    def _unfinished_sources(self) -> list[SourceState]:
        return [
            source
            for source in self._all_sources
            if not source.has_object and source.extension.name in self._extensions
        ]

    def _require_something_to_verify(self) -> None:
        """Raise if `verify` is on and every source is compiled plainly, which proves nothing."""
        settings = self._context.settings
        if settings.verify and not self._plan.is_partial:
            if all(source.attempt.is_plain for source in self._all_sources):
                raise nothing_to_verify(settings)

    # Getting objects.

    def _fetch_first_object(self, source: SourceState) -> None:
        """Look in the cache: for the planned command, and then for the attempt that last worked."""
        self._fetch_object(source)
        if source.has_object:
            return
        names = self._cache.remembered_attempt(source)
        attempt = attempts.from_names(source.attempt, names, may_repair=self._repairs.is_on)
        if attempt != source.attempt:
            source.attempt = attempt
            source.command = self._repairs.command_for(attempt)
            self._fetch_object(source)

    def _fetch_object(self, source: SourceState) -> None:
        """Give a source its cache key, and its object if the cache has one that may be used."""
        if self._reports.listings_for(source.command):
            source.key = None  # its listings are made from a compile's intermediate files
            return
        self._cache.set_key(source, self._strategy.cache_tag)
        if not self._context.settings.verify:  # verifying needs plain nvcc's object too
            source.has_object = self._cache.fetch_object(source)
        if source.has_object:
            self._show_output(source)

    def _show_output(self, source: SourceState) -> None:
        output = self._reports.with_resource_table(source.output, source.command.source)
        self._reporter.tool_output(diagnostics.distinct([output], self._shown))

    def _compile(self, sources: Sequence[SourceState]) -> None:
        """Schedule sources. Among equal chains of steps, the largest file starts first."""

        def size(source: SourceState) -> int:
            return os.path.getsize(os.path.join(self._plan.root, source.command.source))

        if not sources:
            return
        self._scheduler.remote_jobs = self._launchers.remote_jobs
        commands = [source.command for source in sources]
        device_passes = sum(command.architecture_count for command in commands if command.toolkit)
        # Where another build system calls us, it has more sources than we can see.
        has_idle_core = (
            not self._plan.only_compiles and len(sources) + device_passes < self._scheduler.jobs
        )
        # Hardly anyone edits an unpacked sdist, so no later build would use its prefixes.
        is_sdist = os.path.isfile(os.path.join(self._plan.root, "PKG-INFO"))
        records_early = has_idle_core and not is_sdist
        by_size = sorted(sources, key=size, reverse=True)
        self._schedule({source: self._steps_for(source, records_early) for source in by_size})

    def _steps_for(self, source: SourceState, records_early: bool) -> CompileSteps:
        """Return the steps of the preferred strategy if it takes the source, or the plain ones."""
        job = CompileJob(
            source.command,
            self._plan,
            source.extension.name,
            source.directory,
            is_reproducible=self._context.environment.get("SOURCE_DATE_EPOCH") is not None,
            launchers=self._launchers if source.attempt.uses_launcher else None,
            step_cache=self._cache.step_cache(source),
            restore_prefix=partial(
                self._cache.restore_prefix, source, self._task, records_early=records_early
            ),
        )
        if not source.attempt.is_plain:
            steps = self._preferred_steps(source, job)
            if not isinstance(steps, Declined):
                return steps
            if steps.reason:
                self._reporter.notice(f"no fast path for {source.command.source}: {steps.reason}")
            source.attempt = replace(source.attempt, is_plain=True)
            source.why_plain = steps.reason
        return PLAIN.steps(job)

    def _preferred_steps(self, source: SourceState, job: CompileJob) -> CompileSteps | Declined:
        if self._strategy is PLAIN:  # the attempt must say so, or a failure would be tried twice
            return Declined()
        earlier_error = self._cache.remembered_fallback(source)
        if earlier_error:
            return Declined(f"it failed for this file before: {earlier_error}")
        return self._strategy.steps(job)

    def _schedule(self, steps_by_source: dict[SourceState, CompileSteps]) -> None:
        """Give the scheduler these sources' steps all at once, so that it can order them."""
        steps: list[Step] = []
        for source, added in steps_by_source.items():
            source.steps += added.steps
            source.latest_steps = added
            self._owners.update(dict.fromkeys(added.steps, source))
            steps += added.steps
        self._scheduler.add(steps, self._task)

    def _try_again(self, next_attempts: dict[SourceState, Attempt]) -> None:
        """Drop these sources' current steps, and get their objects by other attempts."""
        for source, attempt in next_attempts.items():
            self._cancel(source)
            previous_command = source.command
            source.start_attempt(attempt, self._repairs.command_for(attempt))
            if source.command != previous_command:
                self._fetch_object(source)
            if source.has_object:
                self._cache.remember_attempt(source, attempts.to_names(attempt))
        self._compile([source for source in next_attempts if not source.has_object])

    def _cancel(self, source: SourceState) -> None:
        """Drop a source's current attempt."""
        self._scheduler.cancel(source.steps)
        self._cache.abandon(source)
        if source in self._held:
            self._held.remove(source)

    # Getting binaries.

    def _can_link(self, state: ExtensionState) -> bool:
        return state.has_all_objects and not self._plan.only_compiles

    def _fetch_or_link(self, state: ExtensionState) -> None:
        """Get an extension's binary, if all of its objects are there."""
        if self._can_link(state):
            self._repairs.list_in_plan(state)
            if self._cache.fetch_binary(state):
                self._reporter.tool_output(diagnostics.distinct([state.output], self._shown))
            else:
                self._link(state)

    def _link(self, state: ExtensionState) -> None:
        """Schedule a link, unless the cache knows that it would fail without some repairs."""
        repairs = self._remembered_link_repairs(state)
        if repairs:
            self._repair_link(state, repairs)
            return
        action = partial(self._strategy.link_action, state.extension, state.objects, state.staged)
        state.link_step = Step(f"link {state.extension.name}", action, weight=0.05)
        self._owners[state.link_step] = state
        self._scheduler.add([state.link_step], self._task)

    def _remembered_link_repairs(self, state: ExtensionState) -> list[Repair]:
        """Return the further repairs that a link of these very objects needed before."""
        self._repairs.list_in_plan(state)  # they are part of the link's key
        if not self._repairs.is_on:
            return []
        remembered = repairs_named(self._cache.remembered_link_repairs(state))
        return self._repairs.new_for_link(state, remembered)

    def _repair_link(self, state: ExtensionState, repairs: Sequence[Repair]) -> None:
        """Apply repairs that a link calls for, and compile and link again what they change."""
        state.repairs += repairs
        link = repaired_link(state.extension.link, repairs)
        state.extension = replace(state.extension, link=link)
        state.link_step = None
        next_attempts = {}
        for source in state.sources:
            needed = source.attempt.new_repairs(repairs)
            if needed:
                next_attempts[source] = source.attempt.with_repairs(needed)
        self._try_again(next_attempts)
        self._fetch_or_link(state)

    # Acting on results.

    def _on_tick(self) -> None:
        released = [source for source in self._held if not self._cache.awaits_prefix(source)]
        self._held = [source for source in self._held if source not in released]
        self._compile(released)
        if self._plan.is_installed:
            long_builds.warn_if_long(
                self._unfinished_sources(), self._scheduler.jobs, self._context
            )
        for source in self._unfinished_sources():
            has_listed_inputs = source.latest_steps.has_listed_inputs
            if has_listed_inputs and has_listed_inputs():
                self._cache.scan_ahead(source)

    def _on_finished(self, step: Step) -> None:
        result, owner = step.result, self._owners[step]
        assert result is not None
        for line in (*map(shlex.join, result.commands), *result.remarks):
            self._reporter.detail(line)
        self._reporter.detail(f"{step.label}: {result.seconds:.1f} s")
        for line in result.notices:
            self._reporter.notice(line)
        if isinstance(owner, ExtensionState):
            if step.succeeded:
                self._on_linked(owner, result)
            else:
                self._on_link_failure(owner, result)
        elif owner.trial:
            owner.trial.record(step)
            if owner.trial.is_over:
                self._on_trial_over(owner, owner.trial)
        elif not step.succeeded:
            self._on_compile_failure(owner, result)
        elif result.follow_up:
            self._schedule({owner: result.follow_up})
        elif step is owner.steps[-1]:
            self._on_compiled(owner)

    def _on_compiled(self, source: SourceState) -> None:
        name = source.command.source
        if source.attempt.at_own_standard:
            self._reporter.notice(f"{name} compiles only at the project's own -std")
        source.output = diagnostics.distinct((result.output for result in source.results), set())
        self._reports.write_listings(source)
        self._reporter.info(f"compiled {name} for {source.extension.name}")
        self._show_output(source)
        source.has_object = True
        state = self._extensions[source.extension.name]
        # The link runs while the object is stored, unless a repair may start the source over.
        links_early = self._can_link(state) and not self._remembered_link_repairs(state)
        if links_early:
            self._link(state)
        self._cache.store_object(source)
        self._cache.remember_attempt(source, attempts.to_names(source.attempt))
        if not self._plan.only_compiles:  # its depfiles are still needed
            source.remove_intermediates()
        if self._can_link(state) and not links_early:
            self._link(state)

    def _on_compile_failure(self, source: SourceState, failure: StepResult) -> None:
        state = self._extensions[source.extension.name]
        failed = source.attempt
        attempt = attempts.next_attempt(failed, failure, may_repair=self._repairs.is_on)
        if attempt is None:
            error = failures.compile_error(
                source, failure, self._plan, self._repairs, self._context
            )
            if failure.was_killed or not self._start_trial(source, error):
                self._give_up(state, error)
        elif attempt.uses_launcher != failed.uses_launcher:
            self._drop_launcher(failure)
        else:
            source.last_failure = failure
            if attempt == replace(failed, is_plain=True):
                self._note_fallback(source, failure)
            self._try_again({source: attempt})
            self._fetch_or_link(state)

    def _start_trial(self, source: SourceState, error: BuildError) -> bool:
        """Look for an added architecture that is to blame. Return False if none could be spared."""
        chosen = source.extension.architectures.get(source.command.source)
        if chosen is None or not chosen.added:
            return False
        added_architectures.add_note(error, chosen)
        self._cancel(source)
        source.start_attempt(source.attempt, source.command)
        source.trial = Trial.start(error, source.command, chosen, source.directory, self._context)
        if source.trial:
            self._schedule({source: CompileSteps(tuple(source.trial.steps))})
        return source.trial is not None

    def _on_trial_over(self, failed: SourceState, trial: Trial) -> None:
        """Start an extension again without the architectures that a trial blames, or give up."""
        state = self._extensions[failed.extension.name]
        extension = added_architectures.narrowed(state.extension, trial.culprits)
        if extension is None:
            self._give_up(state, trial.error)
            return
        for arch, error in trial.culprits.items():
            self._reporter.warn(
                f"no code in {extension.name} for {arch.with_ptx(False)}, which the project "
                f"doesn't name, and for which {failed.command.source} doesn't compile: {error}"
            )
        state.extension = extension
        next_attempts = {}
        for source, command in zip(state.sources, extension.compiles, strict=True):
            source.extension = extension
            if command != source.attempt.planned:
                next_attempts[source] = replace(source.attempt.with_repairs(()), planned=command)
        self._try_again(next_attempts)
        self._fetch_or_link(state)

    def _drop_launcher(self, failure: StepResult) -> None:
        """Start every unfinished source again without the launcher, which would fail them all."""
        lines = failure.output.strip().splitlines()
        self._launchers.give_up(lines[-1] if lines else "it failed")
        sources = self._unfinished_sources()
        self._try_again({each: replace(each.attempt, uses_launcher=False) for each in sources})

    def _note_fallback(self, source: SourceState, failure: StepResult) -> None:
        # The error is shown now: if the source is at fault, confirming that takes a whole compile.
        lines = diagnostics.first_error(failure.output)
        error = lines[0] if lines else "it printed nothing"
        self._reporter.notice(
            f"the fast path failed for {source.command.source}; compiling it the plain way: {error}"
        )
        source.why_plain = f"it failed: {error}"
        if failure.would_repeat:
            self._cache.remember_fallback(source, error)

    def _on_linked(self, state: ExtensionState, result: StepResult) -> None:
        state.output = result.output
        self._reporter.tool_output(diagnostics.distinct([result.output], self._shown))
        self._cache.store_binary(state)

    def _on_link_failure(self, state: ExtensionState, failure: StepResult) -> None:
        repairs = self._repairs.for_failed_link(state, failure)
        if repairs:
            self._cache.remember_link_repairs(state, [repair.name for repair in repairs])
            self._repair_link(state, repairs)
        else:
            self._give_up(state, failures.link_error(state, failure, self._repairs, self._context))

    def _give_up(self, state: ExtensionState, error: BuildError) -> None:
        """Drop an optional extension from the build. For any other, raise the error."""
        for source in state.sources:
            self._cancel(source)
        if not state.extension.optional:
            raise error
        self.summary.failed[state.extension.name] = error
        del self._extensions[state.extension.name]

    # Finishing.

    def _publish_objects(self) -> None:
        """Move each object into place, and say what it was made from."""
        for name, state in self._extensions.items():
            (source,) = state.sources
            publish(source.object, os.path.join(self._plan.root, state.extension.output))
            self._repairs.report(state)
            self.summary.add_source(source, self._strategy.name)
            self.summary.manifests[name] = self._cache.manifests_of_object(source)
            self.summary.inputs[name] = self._cache.inputs(source)

    def _check_and_publish(self) -> None:
        """Check that each binary can be loaded, and only then move them all into place."""
        states = list(self._extensions.values())
        symbols = SymbolCheck(self._plan, states, self._context)
        for state in states:
            self.summary.add_results(state, self._strategy.name)
            try:
                with_new_abi = symbols.check(state.extension)
            except BuildError as error:
                self._give_up(state, error)
                continue
            if with_new_abi:
                self.with_new_abi.append(with_new_abi)
                del self._extensions[state.extension.name]
        for name, state in self._extensions.items():
            publish(state.staged, os.path.join(self._plan.root, state.extension.output))
            self._repairs.report(state)
            self.summary.built[name] = symbols.with_checked_record(state.extension)
            self.summary.manifests[name] = self._cache.manifests(state)
            self.summary.outputs[name] = [*(each.output for each in state.sources), state.output]
            self.summary.undefined[name] = symbols.undefined.get(name, [])
