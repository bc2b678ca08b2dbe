"""Runs a scenario, reruns it with different crash points, and compares the decisions."""

import asyncio
import traceback
from collections.abc import Iterator
from itertools import zip_longest
from zlib import crc32

from msgspec import Struct

from ....events.public_events import PublicEvent
from ...common.yaml.loader import Document
from ...wire.errors import ClewError
from ..checker.reference_model import ViolationError
from .backend import Backend, UnsupportedError
from .event_trace import format_event
from .expectations import DocumentPath, ExpectationError
from .schema import Scenario, flatten_steps
from .simulated_backend import SimulatedBackend
from .step_executor import ScenarioRun
from .virtual_service import CrashPredicate


class ScenarioFailure(Struct):
    """A failed expectation or a violated invariant, with the related events."""

    # The location in the scenario document.
    path: DocumentPath
    message: str
    event_lines: list[str]

    def format_report(self, document: Document) -> str:
        lines = [document.get_child(*self.path).format_message(self.message)]
        return "\n".join(
            [*lines, "Related events:", *self.event_lines] if self.event_lines else lines
        )


class ScenarioResult(Struct):
    """The totals over all runs of one scenario, and its first failure."""

    run_count: int = 0
    crash_count: int = 0
    failure: ScenarioFailure | None = None
    # Why the backend cannot run the scenario.
    skip_reason: str | None = None


async def execute_run(
    backend: Backend, run: ScenarioRun, result: ScenarioResult, message_prefix: str = ""
) -> None:
    """Execute `run`, and add its counts and any failure to `result`."""
    # A simulated run never suspends. Yield once, or the outer loop would accumulate the cleanup
    # callbacks of earlier runs.
    await asyncio.sleep(0)
    path, related_ids = (), ()
    try:
        await run.run()
        return
    except UnsupportedError as error:
        result.skip_reason = str(error)
        return
    except ExpectationError as error:
        message, path, related_ids = str(error), error.path, error.related_ids
    except ViolationError as error:
        message, related_ids = str(error), error.related_ids
    except ClewError as error:
        message = error.detail
    except Exception:
        message = f"an internal error\n{traceback.format_exc()}"
    finally:
        result.run_count += 1
        result.crash_count += backend.crash_count
    for records in await backend.read_new_commits():
        run.trace.add_records(records)
    message = message_prefix + run.trace.replace_ids_with_names(message)
    result.failure = ScenarioFailure(
        (*run.path, *path), message, run.trace.format_related_events(related_ids)
    )


async def run_simulated_scenario(
    scenario: Scenario, *, crash_everywhere: bool = False
) -> ScenarioResult:
    """Run `scenario` in virtual time. With `crash_everywhere`, rerun it for every crash point."""
    result = ScenarioResult()
    backend = SimulatedBackend(
        small_commits=scenario.small_commits, crash_predicate=_crash_at_rate(scenario.crash_rate)
    )
    first_run = ScenarioRun(scenario, backend)
    await execute_run(backend, first_run, result)
    if result.failure:
        return result
    for message_prefix, rerun_backend, with_retried_faults in _iter_reruns(
        scenario, first_run, backend.commit_count, crash_everywhere
    ):
        run = ScenarioRun(scenario, rerun_backend, with_retried_faults=with_retried_faults)
        await execute_run(rerun_backend, run, result, message_prefix)
        result.failure = result.failure or _compare_runs(first_run, run, message_prefix)
        if result.failure:
            break
    return result


def _iter_reruns(
    scenario: Scenario, first_run: ScenarioRun, commit_count: int, crash_everywhere: bool
) -> Iterator[tuple[str, SimulatedBackend, bool]]:
    """Yield the message prefix, the backend and `with_retried_faults` of each rerun."""
    small_commits = scenario.small_commits
    faulty_steps = [step for step in flatten_steps(scenario.steps) if step.fail or step.crash]
    if first_run.is_comparable and (
        scenario.crash_rate or any(step.retry for step in faulty_steps)
    ):
        crash_free_backend = SimulatedBackend(small_commits=small_commits)
        yield (
            "without the crashes that it recovers from, ",
            crash_free_backend,
            not first_run.are_faults_transparent,
        )
    if not crash_everywhere:
        return
    for number in range(commit_count):
        for phase in ("before-commit", "after-commit"):
            backend = SimulatedBackend(
                small_commits=small_commits, crash_predicate=_crash_only_at(number, phase)
            )
            yield f"with a crash {phase.partition('-')[0]} commit {number + 1}, ", backend, True
    # The scenario's own faults would hit different commits if the commit boundaries changed.
    small_commits = small_commits or not any(
        step.fail or "commit" in (step.crash or "") for step in faulty_steps
    )
    backend = SimulatedBackend(small_commits=small_commits, crash_predicate=lambda *_: True)
    yield "with a crash on both sides of every decision, ", backend, True


def _crash_at_rate(rate: float) -> CrashPredicate | None:
    """Return a predicate that selects a fraction `rate` of the crash points, deterministically."""
    return (lambda *point: crc32(repr(point).encode()) % 997 < rate * 997) if rate else None


def _crash_only_at(*point: object) -> CrashPredicate:
    return lambda *candidate: candidate == point


def _format_decision(event: PublicEvent | None) -> str:
    return " ".join(format_event(event).split()) if event else "no further event"


def _compare_runs(
    first_run: ScenarioRun, second_run: ScenarioRun, message_prefix: str
) -> ScenarioFailure | None:
    """Return a failure for the first decision that differs between the runs, or None."""
    if not first_run.is_comparable or first_run.trace.has_identical_decisions(second_run.trace):
        return None
    decision_lists = (
        run.trace.list_decisions(before=first_run.first_jump_at) for run in (first_run, second_run)
    )
    for expected, actual in zip_longest(*decision_lists):
        if expected != actual:
            related_ids = {
                event.get("application", "") for event in (expected, actual) if event
            } - {""}
            message = (
                f"{message_prefix}the outcome differs:\n"
                f"  expected {_format_decision(expected)}\n"
                f"  found    {_format_decision(actual)}"
            )
            return ScenarioFailure((), message, second_run.trace.format_related_events(related_ids))
    return None
