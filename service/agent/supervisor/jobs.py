"""The lifecycle of running containers: start, output, limits and termination."""

import math
import os
import secrets
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...wire.agent_protocol import ContainerExit, StopCommand, StopReason
from . import cgroups, memory, output, processes
from .capture import FdWatcher, OutputCapture
from .clock import get_uptime
from .job import SupervisedJob, build_end
from .journal import Journal, JournalEntry
from .messages import Acknowledge, Refuse, Spawn, StatusUpdate
from .processes import ProcessInfo, ProcessSnapshot
from .spawn import CANNOT_RUN, NotStartedError, build_node_failure, read_launch_error, spawn_process

# Polling intervals in seconds: for memory use, and for the exit of terminating processes.
_MEMORY_CHECK_INTERVAL, _EXIT_CHECK_INTERVAL = 0.5, 0.05
# The next memory check is delayed by the scan's duration times the factor, up to the maximum.
_MAX_MEMORY_CHECK_DELAY, _SCAN_DELAY_FACTOR = 4.0, 30
# Grace periods in seconds: for processes that outlive the leader, such as a `tee`, and for jobs
# that the supervisor aborts.
_ORPHAN_GRACE, _LOSS_GRACE = 1.0, 10.0
# Seconds between the journal records which state that the containers are still running.
_ALIVE_INTERVAL = 1.0


class JobManager:
    """Starts, monitors and terminates jobs, and collects their changes in `pending_update`."""

    def __init__(
        self,
        journal: Journal,
        directory: Path,
        watcher: FdWatcher,
        is_agent_connected: Callable[[], bool],
    ) -> None:
        self._journal = journal
        self._is_agent_connected = is_agent_connected
        self._output_root = str(directory / output.OUTPUT_DIRECTORY)
        self._watcher = watcher
        self._null_fd = os.open(os.devnull, os.O_RDONLY)
        self._jobs_by_leader_pid: dict[int, SupervisedJob] = {}
        # Jobs that have a `kill_time`.
        self._terminating: set[SupervisedJob] = set()
        self._next_memory_check = 0.0
        self.pending_update = StatusUpdate()
        self._next_expiry = math.inf
        self._blocked: set[OutputCapture] = set()
        self.running = {
            id: SupervisedJob(entry, alive_time=journal.header.alive_time)
            for id, entry in journal.entries.items()
            if not entry.end
        }
        # Abort an earlier supervisor's jobs: their output pipes have no reader, and only a parent
        # can collect an exit status.
        self.abort_all("its node's supervisor was killed")

    def start_job(self, command: Spawn) -> None:
        """Journal and spawn a container. A `command` whose id is in the journal is ignored."""
        id, launch_token = command.work.id, secrets.token_hex(8)
        if id in self._journal.entries:
            return
        entry = JournalEntry(
            command.work,
            launch_token,
            cgroup=command.cgroups and f"{command.cgroups}/{launch_token}",
        )
        writer = output.OutputWriter(self._get_output_directory(id), command.output_limit)
        capture = OutputCapture(
            writer, self._watcher, self._blocked, partial(self._count_output, id)
        )
        job = self.running[id] = SupervisedJob(entry, capture)
        command.environment[processes.LAUNCH_TOKEN_VARIABLE] = launch_token
        try:
            self._journal.add_entry(entry)
            # An agent that has closed its connection, and then finds no entry in the journal,
            # reports that the container never started. This check must follow the write.
            if not self._is_agent_connected():
                del self.running[id]
                self._journal.remove_entries([id])
                return
            output.delete_output(self._get_output_directory(id))
            self._spawn_leader(job, command)
        except NotStartedError as error:
            self._finish_job(job, error.end)
        except OSError as error:
            self._finish_job(job, build_node_failure(id, error))
        except ValueError as error:
            self._finish_job(
                job, ContainerExit(id, CANNOT_RUN, f"cannot run it: {error}", blame="request")
            )

    def _spawn_leader(self, job: SupervisedJob, command: Spawn) -> None:
        entry, stdio = job.entry, [self._null_fd]
        cgroup = Path(entry.cgroup) if entry.cgroup else None
        if cgroup:
            cgroups.create_cgroup(cgroup, entry.work.resources)
        assert job.capture
        try:
            for stream in (1, 2):
                stdio.append(job.capture.open_pipe(stream))
            entry.pid, job.error_pipe = spawn_process(command, cgroup, stdio)
        finally:
            for write_end in stdio[1:]:
                os.close(write_end)
        self._jobs_by_leader_pid[entry.pid] = job
        entry.start_time = get_uptime()
        if command.max_runtime is not None:
            job.expiry_time = entry.start_time + command.max_runtime
            job.expiry_grace = command.grace
            self._next_expiry = min(self._next_expiry, job.expiry_time)
        entry.birth = leader.start_ticks if (leader := processes.read_process(entry.pid)) else 0
        self._journal.update_entry(entry)
        self.pending_update.started.append(entry.work.id)

    def refuse_job(self, command: Refuse) -> None:
        if command.work.id not in self._journal.entries:
            end = ContainerExit(command.work.id, CANNOT_RUN, command.message, blame="request")
            self._finish_job(SupervisedJob(JournalEntry(command.work)), end)

    def handle_stop(self, command: StopCommand) -> None:
        if job := self.running.get(command.id):
            # The service's timer is only a backstop, and cannot know when the container started.
            if command.reason == "expired" and job.expiry_grace is not None:
                return
            self.reap_children()
            self._stop_job(job, command.grace, command.reason)
        elif command.id not in self._journal.entries:
            # The container was never started, so it needs no journal entry.
            self.pending_update.ends.append(
                ContainerExit(command.id, signalled=True, runtime=0, stop_reason=command.reason)
            )

    def _stop_job(self, job: SupervisedJob, grace: float, reason: StopReason | None) -> None:
        if not (job.signalled or job.has_no_leader):
            job.signalled = job.needs_sigterm = True
            job.stop_reason = reason
        self._schedule_kill(job, grace)

    def abort_all(self, reason: str, grace: float = _LOSS_GRACE) -> None:
        """Terminate all jobs within `grace` seconds. Those not yet ending are reported as lost."""
        for job in self.running.values():
            if job.exit_status is None and not job.signalled:
                if job.loss_reason is None:
                    job.needs_sigterm = True
                job.loss_reason = reason
            self._schedule_kill(job, grace)

    def _schedule_kill(self, job: SupervisedJob, seconds: float) -> None:
        """Schedule SIGKILL in `seconds`, unless it is already due earlier."""
        job.kill_time = min(job.kill_time, get_uptime() + seconds)
        self._terminating.add(job)
        if job.capture:
            job.capture.is_terminating = True

    def extend_grace_periods(self, stall_seconds: float) -> None:
        """Postpone each SIGKILL: during a stall a job may be frozen too, or blocked on output."""
        for job in self._terminating:
            job.kill_time += stall_seconds

    def acknowledge_output(self, command: Acknowledge) -> None:
        now = get_uptime()
        for id, offset in command.offsets.items():
            if (job := self.running.get(id)) and job.capture:
                job.capture.leases.renew_lease(command.reader, offset, now)

    def renew_leases(self, *, is_connected: bool) -> None:
        now = get_uptime()
        for job in self.running.values():
            if job.capture:
                job.capture.leases.renew_all(now, is_connected=is_connected)

    def _count_output(self, id: str, byte_count: int) -> None:
        self.pending_update.wrote[id] = self.pending_update.wrote.get(id, 0) + byte_count

    def reap_children(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if job := self._jobs_by_leader_pid.pop(child[0], None):
                    job.exit_status = os.waitstatus_to_exitcode(child[1])
                    # A job that is already terminating keeps its full grace period, because a
                    # wrapper script usually exits before its children.
                    if job not in self._terminating:
                        self._schedule_kill(job, _ORPHAN_GRACE)

    def get_poll_timeout(self) -> float:
        """Return the seconds until `check_jobs` has work that no signal or pipe will trigger."""
        now = get_uptime()
        due_times = [now if job.has_no_leader else job.kill_time for job in self._terminating]
        return min(
            _MEMORY_CHECK_INTERVAL,
            max(_EXIT_CHECK_INTERVAL, min([self._next_expiry, *due_times]) - now),
        )

    def check_jobs(self, now: float) -> None:
        """Send the signals that are due, and finish each job whose last process has exited.

        `now` must precede the last `reap_children`, and any stall that the grace periods have not
        been extended for.
        """
        if self._next_expiry <= now:
            self._stop_expired_jobs(now)
        for capture in list(self._blocked):
            capture.try_unblock()
        self._check_processes(now)
        is_due = now > self._journal.header.alive_time + _ALIVE_INTERVAL
        if is_due and self.running:
            self._journal.record_alive_time(now)

    def _stop_expired_jobs(self, now: float) -> None:
        for job in self.running.values():
            if job.expiry_time <= now:
                job.expiry_time = math.inf
                if job not in self._terminating:
                    self._stop_job(job, job.expiry_grace or 0, "expired")
        self._next_expiry = min((j.expiry_time for j in self.running.values()), default=math.inf)

    def _check_processes(self, now: float) -> None:
        """Enforce memory limits and advance terminations, scanning /proc only if necessary."""
        due_jobs = [
            j for j in self._terminating if j.has_no_leader or j.needs_sigterm or j.kill_time <= now
        ]
        check_memory = False
        if now >= self._next_memory_check:
            self._next_memory_check = now + _MEMORY_CHECK_INTERVAL
            check_memory = any(map(_get_polled_memory_limit, self.running.values()))
        if not (due_jobs or check_memory):
            return
        all_exited = all(job.exit_status is not None for job in due_jobs)
        if (
            all_exited
            and not check_memory
            and not processes.may_have_orphans(self._jobs_by_leader_pid)
        ):
            for job in due_jobs:
                self._finish_job(job)
            return
        scan_start = get_uptime()
        snapshot = self._scan_processes()
        if check_memory:
            self._enforce_memory_limits(snapshot)
            # Scan less often on a machine with many processes.
            self._next_memory_check += min(
                _MAX_MEMORY_CHECK_DELAY, _SCAN_DELAY_FACTOR * (get_uptime() - scan_start)
            )
        for job in due_jobs:
            self._advance_termination(job, snapshot, now)

    def _scan_processes(self) -> ProcessSnapshot:
        jobs = self.running.values()
        snapshot = ProcessSnapshot(
            [j.entry for j in jobs if j.capture], [j.entry for j in jobs if not j.capture]
        )
        for id, job in self.running.items():
            if job.entry.cgroup and job in self._terminating:
                snapshot.members[id] |= cgroups.list_processes(Path(job.entry.cgroup))
        return snapshot

    def _enforce_memory_limits(self, snapshot: ProcessSnapshot) -> None:
        for id, job in self.running.items():
            members, limit = snapshot.members[id], _get_polled_memory_limit(job)
            if limit and memory.exceeds_limit(members, limit):
                job.oom_kill = "container"
                self._schedule_kill(job, 0)
                _signal_job(job, members, signal.SIGKILL)

    def _advance_termination(
        self, job: SupervisedJob, snapshot: ProcessSnapshot, now: float
    ) -> None:
        """Finish `job` if it has no processes left, or else send SIGTERM or SIGKILL if due."""
        members = snapshot.members[job.entry.work.id]
        if snapshot.unattributed and job.has_no_leader:
            # Assign an unattributed process to the last remaining job that could have started it.
            other_start_ticks = (
                j.entry.birth for j in self.running.values() if j is not job and j.capture
            )
            min_start_ticks = min(other_start_ticks, default=math.inf)
            members |= {
                process
                for process in snapshot.unattributed
                if process.start_ticks < min_start_ticks
            }
        if members:
            job.alive_time = now
        if job.has_no_leader and not members:
            self._finish_job(job)
        elif job.needs_sigterm:
            job.needs_sigterm = False
            _signal_job(job, members, signal.SIGTERM)
            # A stopped process runs its handler only once it is continued.
            _signal_job(job, members, signal.SIGCONT)
        elif job.kill_time <= now:
            _signal_job(job, members, signal.SIGKILL)

    def _finish_job(self, job: SupervisedJob, end: ContainerExit | None = None) -> None:
        """Clean up `job`, then journal and report its exit. `end` is given for a launch error."""
        entry = job.entry
        # For an earlier supervisor's container, the last time it was seen running is the best known
        # end time.
        entry.end_time = get_uptime() if job.capture or end else job.alive_time
        if job.capture:
            job.capture.close()
            entry.output_size = job.capture.writer.size
            self.pending_update.output_sizes[entry.work.id] = entry.output_size
        if entry.cgroup:
            job.oom_kill = cgroups.remove_cgroup(Path(entry.cgroup))
        if job.error_pipe is not None:
            end = read_launch_error(job.error_pipe)
        runtime = 0 if end else entry.measure_runtime(entry.end_time)
        if runtime is None:
            entry.end_time = None
        else:
            entry.end_time = max(entry.end_time, entry.start_time or 0)
            self.pending_update.end_times[entry.work.id] = entry.end_time
        entry.end = replace(end or build_end(job), runtime=runtime)
        self._journal.update_entry(entry)
        self.running.pop(entry.work.id, None)
        self._terminating.discard(job)
        self.pending_update.ends.append(entry.end)

    def _get_output_directory(self, id: str) -> str:
        return f"{self._output_root}/{id}"


def _get_polled_memory_limit(job: SupervisedJob) -> float:
    """Return the memory limit that polling must enforce, or 0 if there is none or a cgroup does."""
    return 0 if job.entry.cgroup else job.entry.work.resources.get("memory", 0)


def _signal_job(job: SupervisedJob, members: set[ProcessInfo], signal_number: int) -> None:
    # The process group id cannot be reused until the leader is reaped.
    process_group = None if job.has_no_leader else job.entry.pid
    if process_group:
        with suppress(OSError):
            os.killpg(process_group, signal_number)
    for process in members:
        if process.process_group != process_group:
            processes.send_signal(process, signal_number)
