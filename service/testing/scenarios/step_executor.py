"""Executes a scenario's steps once on one backend, and checks the log after each step."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from typing import Any

from ....events.records import Record
from ....events.units import to_microseconds
from ...config.queue_file import BUILT_IN_QUEUE_FILE
from ...engine.commands.submit import SubmitApplications
from ...engine.commands.tokens import CreateToken, RevokeToken, generate_secret
from ...engine.commands.transaction import Command
from ...wire.errors import ClewError, ConflictError, NotFoundError
from ...wire.quantities import Duration, parse_duration
from ..checker.checker import LogChecker
from ..checker.reference_model import ALLOCATED_STATES, ViolationError
from . import expectations
from .backend import Backend, CommandCall, CommitFault, FaultInjectedError, StartOptions
from .command_builder import CommandBuilder, build_caller, build_config_command
from .event_trace import EventTrace
from .expectations import DocumentPath, ExpectationError, matches_pattern
from .livelock_guard import compute_work_limit
from .names import KnownNames
from .schema import (
    CLIENT_ACTIONS,
    AgentSpec,
    Expectation,
    ForeignAllocationKey,
    NodeProcess,
    NodeReturn,
    Restart,
    Restore,
    Scenario,
    ScenarioStep,
    StepShorthand,
    expand_shorthand,
    get_restore,
    list_actions,
)

# Long enough for every default delay and deadline to elapse several times.
_QUIESCENCE_SECONDS = 300
_RECONNECT_SECONDS, _COMMAND_WAIT_SECONDS = 5, 60
_AGENT_ORPHAN_PREFIX = "orphan/"
_ALLOWED_WHILE_DOWN = (
    *("restart", "advance", "jump", "disk", "silence", "repeat", "calm"),
    *("stall", "kill", "recover", "clock", "restore", "rewind"),
)


class ScenarioRun:
    """One execution of a scenario."""

    def __init__(
        self, scenario: Scenario, backend: Backend, *, with_retried_faults: bool = True
    ) -> None:
        """Unless `with_retried_faults`, omit the faults of steps that have `retry`."""
        self._reset_log()
        # The location of the current step in the scenario document.
        self.path: DocumentPath = ()
        # False once a retried fault was injected where it legitimately changes later decisions.
        self.are_faults_transparent = True
        # A preemption cycle that is overdue after a `jump` runs immediately, unless a restart has
        # dropped its timer. It then runs at the next interval, so runs may diverge from this time
        # on.
        self.first_jump_at: int | None = None
        # False once there is an agent, a clock step or a restore. A crash then legitimately changes
        # the order of the service's inputs, and so its decisions.
        self.is_comparable = True
        self._is_disk_full = False
        self._scenario = scenario
        self._backend = backend
        self._with_retried_faults = with_retried_faults
        self._names = KnownNames(scenario)
        self._agents: list[str] = []
        self._backups: dict[str, list[list[Record]]] = {}
        self._key_numbers = count(1)
        # The id and secret of each token, by user.
        self._tokens: dict[str, tuple[str, str]] = {}

    def _reset_log(self) -> None:
        self.trace = EventTrace()
        self._commits: list[list[Record]] = []
        self._checker = LogChecker()
        self._command_builder = CommandBuilder(self.trace, self._checker.model)

    async def run(self) -> None:
        with self._backend.activate_runtime():
            await self._run_scenario()

    async def _run_scenario(self) -> None:
        scenario = self._scenario
        await self._backend.start_service(
            StartOptions(
                build_config_command(scenario.config or BUILT_IN_QUEUE_FILE, from_file=True)
            )
        )
        await self._check_new_commits()
        if scenario.nodes:
            self.path = ("nodes",)
            await self._run_step(ScenarioStep(register=scenario.nodes))
        for index, spec in enumerate(scenario.agents):
            self.path = ("agents", index)
            await self._run_step(ScenarioStep(agent=spec))
        await self._run_steps(scenario.steps, ("steps",))
        await self._backend.check_outcomes(self.trace.records)

    async def _run_steps(
        self, steps: list[ScenarioStep | StepShorthand], path: DocumentPath
    ) -> None:
        for index, step in enumerate(map(expand_shorthand, steps)):
            self.path = (*path, index)
            if step.repeat:
                for _ in range(step.repeat.times):
                    await self._run_steps(step.repeat.steps, (*path, index, "repeat", "steps"))
            else:
                await self._run_step(step)

    async def _run_step(self, step: ScenarioStep) -> None:
        backend, action = self._backend, list_actions(step)[0]
        if not (backend.is_running or action in _ALLOWED_WHILE_DOWN):
            if self._scenario.allow_refusals:
                return
            raise ExpectationError((), "a restart before this step", "the service down")
        if not self._scenario.allow_refusals or step.expect:
            self._names.check_step(step)
        if step.expect:
            await self._wait_for_expectation(step.expect)
        elif step.calm:
            for calm_step in self._iter_calm_steps():
                await self._run_step(calm_step)
        else:
            await self._run_action(action, step)

    async def _run_action(self, action: str, step: ScenarioStep) -> None:
        rejection = reply = None
        try:
            reply = await self._run_with_fault(step, self._prepare_action(action, step))
        except FaultInjectedError:
            await self._check_new_commits()
            return
        except ClewError as error:
            rejection = error
        await self._check_new_commits()
        self._check_response(step, rejection, reply)

    async def _check_new_commits(self) -> None:
        await self.read_log()
        await self._backend.check_state(self._checker)

    async def read_log(self) -> None:
        self._add_commits(await self._backend.read_new_commits())

    def _add_commits(self, commits: list[list[Record]]) -> None:
        self._commits += commits
        for records in commits:
            self.trace.add_records(records)
            self._names.add_records(records)
        for records in commits:
            self._checker.check_commit(records)

    async def _wait_for_expectation(self, expectation: Expectation) -> None:
        for attempt_count in count(1):
            try:
                await expectations.check_expectation(expectation, self._backend, self.trace)
                return
            except ExpectationError as error:
                if not await self._backend.wait_before_retry(attempt_count):
                    error.path = ("expect", *error.path)
                    raise
                await self.read_log()

    def _check_response(self, step: ScenarioStep, rejection: ClewError | None, reply: Any) -> None:
        actual = f"{rejection.status}: {rejection.detail}" if rejection else "success"
        if step.refused is not None:
            if not (
                rejection and (step.refused == rejection.status or str(step.refused) in actual[5:])
            ):
                raise ExpectationError(("refused",), f"a refusal ({step.refused})", actual)
        elif rejection and (rejection.status == 500 or not self._scenario.allow_refusals):
            raise ExpectationError((), "success", actual)
        elif step.reply is not None:
            reply = reply[0] if isinstance(reply, list) and len(reply) == 1 else reply
            if not matches_pattern(step.reply, reply):
                raise ExpectationError(("reply",), step.reply, reply)

    async def _run_with_fault(
        self, step: ScenarioStep, run_action: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Run the action with the step's `crash` or `fail` armed, and apply its `retry`."""
        backend, phase = self._backend, step.fail or step.crash
        if step.retry and not self._with_retried_faults:
            return await run_action()
        if phase in ("before-commit", "after-commit"):
            backend.fault = CommitFault(not step.fail, phase, step.commit)
            # A restart resets the timeout of a node without heartbeats, and of an overdue lease.
            if step.retry and (
                backend.silent_nodes or step.jump or step.disk or self._is_disk_full
            ):
                self.are_faults_transparent = False
        try:
            reply = await self._run_until_fault(run_action)
        except FaultInjectedError:
            if not step.retry:
                await self._backend.advance_time(backend.get_time())
                raise
            if not (backend.is_running or step.restart):
                await backend.start_service(StartOptions())
            return await run_action()
        if step.retry and (second_reply := await run_action()) != reply and not step.token:
            raise ExpectationError(("retry",), f"the first reply again, {reply}", second_reply)
        return reply

    async def _run_until_fault(self, run_action: Callable[[], Awaitable[Any]]) -> Any:
        """Run the action. If the commit of an armed crash never occurs, crash afterward."""
        backend = self._backend
        try:
            return await run_action()
        finally:
            untriggered_fault, backend.fault = backend.fault, None
            if untriggered_fault and untriggered_fault.is_crash and backend.is_running:
                await backend.kill_service()
                raise FaultInjectedError

    def _prepare_action(self, action: str, step: ScenarioStep) -> Callable[[], Awaitable[Any]]:
        """Return an idempotent callable that performs the action of `step`."""
        backend = self._backend
        if action in CLIENT_ACTIONS:
            call = self._build_call(self._build_command(action, step), step)
            return lambda: self._send_command(call)
        if step.return_:
            calls = [
                self._build_call(command, step)
                for command in self._command_builder.build_reconciliation_commands(step.return_)
            ]
            return lambda: self._reconcile_node(step.return_, calls)
        if step.restart:
            restart = step.restart
            until = backend.get_time() + _parse_micros(restart.after)
            clock_steps = [-_parse_micros(restart.clock_behind)]
            return lambda: self._restart_service(restart, until, clock_steps)
        if action in ("advance", "jump"):
            until = backend.get_time() + _parse_micros(getattr(step, action))
            if action == "jump":
                self.first_jump_at = self.first_jump_at or until
            return lambda: backend.advance_time(until, frozen=action == "jump")
        if step.disk:
            self._is_disk_full = step.disk == "full"
            return lambda: backend.set_disk_full(self._is_disk_full)
        if step.silence:
            return lambda: self._silence_node(step.silence or "")
        if step.snapshot:
            return backend.take_snapshot
        if action == "crash":
            return lambda: backend.kill_service(step.crash == "during-snapshot")
        return lambda: self._run_recovery_step(step)

    async def _run_recovery_step(self, step: ScenarioStep) -> None:
        """Run a step that takes no `crash`, `fail` or `retry`."""
        backend = self._backend
        self.is_comparable &= step.backup is not None
        if step.agent:
            await self._start_agent(step.agent)
        elif step.stall and step.stall.service is not None:
            await backend.stall_service(backend.get_time() + _parse_micros(step.stall.service))
        elif process := step.stall or step.kill:
            await self._inject_node_fault(process, is_stall=step.stall is not None)
        elif step.recover:
            await backend.recover_node(self._require_agent(step.recover))
        elif clock := step.clock:
            await backend.step_clock(_parse_micros(clock.forward) - _parse_micros(clock.back))
        elif step.backup:
            position = await backend.save_backup(step.backup)
            await self.read_log()
            self._backups[step.backup] = [
                c for c in self._commits if c[-1].last_position <= position
            ]
        elif restore := get_restore(step):
            await self._restore_backup(restore, is_marked=step.restore is not None)

    async def _start_agent(self, spec: AgentSpec) -> None:
        if spec.id in self._agents:
            raise ConflictError(f"node {spec.id} already has an agent: use recover to restart it")
        self._agents.append(spec.id)
        await self._backend.start_agent(spec)

    def _require_agent(self, node: str) -> str:
        if node not in self._agents:
            raise NotFoundError(f"there is no node {node} with an agent")
        return node

    async def _inject_node_fault(self, process: NodeProcess, *, is_stall: bool) -> None:
        node = self._require_agent(process.agent or process.supervisor or "")
        if process.agent:
            await self._backend.inject_node_fault(node, "stall-agent" if is_stall else "kill-agent")
        else:
            fault = "stall-supervisor" if is_stall else "kill-supervisor"
            await self._backend.inject_node_fault(node, fault)

    async def _restore_backup(self, restore: Restore, *, is_marked: bool) -> None:
        backend = self._backend
        if restore.backup not in self._backups:
            raise NotFoundError(f"no earlier step has made the backup {restore.backup}")
        if backend.is_running:
            await backend.kill_service()
        await backend.advance_time(backend.get_time() + _parse_micros(restore.after))
        await backend.restore_backup(restore.backup, is_marked=is_marked)
        self._reset_log()
        self._add_commits(self._backups[restore.backup])
        await backend.start_service(StartOptions(drop_snapshots=restore.snapshots == "drop"))

    def _build_command(self, action: str, step: ScenarioStep) -> Command[Any]:
        if step.token:
            return CreateToken(step.token, generate_secret())
        if step.revoke:
            if step.revoke not in self._tokens:
                raise NotFoundError(f"no step has made a token for {step.revoke}")
            return RevokeToken(self._tokens[step.revoke][0])
        return self._command_builder.build_command(action, step)

    def _build_call(self, command: Command[Any], step: ScenarioStep) -> CommandCall:
        caller = build_caller(step.as_)
        # Send no key if the applications have ids, to test that an id alone makes a retry
        # idempotent.
        has_ids = isinstance(command, SubmitApplications) and all(spec.id for spec in command.specs)
        key = step.key or (None if has_ids else f"step-{next(self._key_numbers)}")
        token = self._tokens.get(step.as_) if isinstance(step.as_, str) else None
        return CommandCall(command, caller, key, token and token[1])

    async def _send_command(self, call: CommandCall) -> Any:
        reply, command = await self._backend.send_command(call), call.command
        if isinstance(command, CreateToken):
            user = command.spec.user or command.spec.node or ""
            self._tokens[user] = (reply["id"], reply["token"] or command.secret or "")
        return reply

    async def _silence_node(self, node: str) -> None:
        if node not in self._checker.model.nodes:
            raise NotFoundError(f"there is no node {node}")
        if node in self._agents:
            raise ConflictError(f"node {node} has an agent: use stall or kill to silence it")
        await self._backend.advance_time(self._backend.get_time())
        self._backend.silent_nodes.add(node)

    async def _reconcile_node(self, report: NodeReturn | None, calls: list[CommandCall]) -> None:
        for call in calls:
            await self._backend.send_command(call)
        self._backend.silent_nodes.discard(report.node if report else "")

    async def _restart_service(self, restart: Restart, until: int, clock_steps: list[int]) -> None:
        """Restart at `until`. `clock_steps` is consumed, so that a retry does not repeat it."""
        if self._backend.is_running:
            await self._backend.kill_service()
        await self._backend.advance_time(until)
        config = build_config_command(restart.config, from_file=True) if restart.config else None
        if clock_steps and (offset := clock_steps.pop()):
            self.is_comparable = False
            await self._backend.step_clock(offset)
        await self._backend.start_service(
            StartOptions(config, restart.snapshots == "drop", restart.reboot)
        )

    def _iter_calm_steps(self) -> Iterator[ScenarioStep]:
        """Yield steps that repair all faults, then end containers until no more are allocated."""
        model = self._checker.model
        yield ScenarioStep(disk="free")
        if not self._backend.is_running:
            yield ScenarioStep(restart=Restart())
        yield from (ScenarioStep(recover=node_id) for node_id in self._agents)
        if self._agents:
            yield ScenarioStep(advance=_RECONNECT_SECONDS)
        if model.is_paused:
            yield ScenarioStep(resume=True)
        for id, node in list(model.nodes.items()):
            if not node.spec.agent:
                yield ScenarioStep(return_=NodeReturn(id, list(node.containers)))
            keys = [key for key in node.foreign if not key.startswith(_AGENT_ORPHAN_PREFIX)]
            yield from (ScenarioStep(remove_foreign=ForeignAllocationKey(id, key)) for key in keys)
            if node.is_drained:
                yield ScenarioStep(undrain=id)
        yield ScenarioStep(advance=_QUIESCENCE_SECONDS)
        for _ in range(compute_work_limit(len(model.containers))):
            if not (
                allocated := [
                    container
                    for container in model.containers.values()
                    if container.state in ALLOCATED_STATES
                ]
            ):
                return
            # A container with a command exits without a `release` step.
            commandless_ids = [
                container.id for container in allocated if not container.options.constraints.agent
            ]
            yield (
                ScenarioStep(release=commandless_ids)
                if commandless_ids
                else ScenarioStep(advance=_COMMAND_WAIT_SECONDS)
            )
        raise ViolationError("containers are still allocated, though all faults are repaired")


def _parse_micros(duration: Duration | None) -> int:
    return to_microseconds(parse_duration(duration or 0, "duration"))
