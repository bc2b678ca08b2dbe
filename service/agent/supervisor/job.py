"""The supervisor's state for one running container, and the description of its exit."""

import math
import os
import signal

from msgspec import Struct

from ...wire.agent_protocol import ContainerExit, StopReason
from ...wire.quantities import format_amount
from .capture import OutputCapture
from .cgroups import OomKill
from .journal import JournalEntry


class SupervisedJob(Struct, eq=False):
    """A container that has not ended. Its leader is the process that the supervisor spawned."""

    entry: JournalEntry
    # None if an earlier supervisor started it.
    capture: OutputCapture | None = None
    # The pipe on which a forked child reports a failure before exec.
    error_pipe: int | None = None
    # The leader's exit status, or the negated signal number. None until the leader is reaped.
    exit_status: int | None = None
    # Uptimes: when `max_runtime` elapses, when SIGKILL is due, and when it was last seen running.
    expiry_time: float = math.inf
    kill_time: float = math.inf
    alive_time: float = 0
    # Seconds from SIGTERM to SIGKILL at `expiry_time`. None if it has no time limit.
    expiry_grace: float | None = None
    needs_sigterm: bool = False
    signalled: bool = False
    stop_reason: StopReason | None = None
    oom_kill: OomKill | None = None
    # Why the supervisor aborted it. If set, it is reported as lost.
    loss_reason: str | None = None

    @property
    def has_no_leader(self) -> bool:
        """Whether the leader has been reaped, or is not this supervisor's child."""
        return self.exit_status is not None or self.capture is None


def build_end(job: SupervisedJob) -> ContainerExit:
    work = job.entry.work
    if job.loss_reason or job.exit_status is None:
        return ContainerExit(work.id, message=job.loss_reason, lost=True)
    code, message = job.exit_status, None
    if code < 0:
        code, message = 128 - code, f"killed by signal {-code} ({signal.strsignal(-code)})"
    if job.oom_kill == "container":
        limit = format_amount("memory", work.resources.get("memory", 0))
        code, message = 128 + signal.SIGKILL, f"killed for using more than its {limit} of memory"
    elif job.oom_kill == "node":
        message = "its node ran out of memory, and the kernel killed a process of this container"
    if job.capture and (writer := job.capture.writer).lost_bytes:
        status = message or f"exited with status {code}"
        message = (
            f"{status}, and its node could not store {writer.lost_bytes:,} bytes of its output: "
            f"{writer.error}"
        )
        code = code or os.EX_IOERR
    return ContainerExit(work.id, code, message, job.signalled, stop_reason=job.stop_reason)
