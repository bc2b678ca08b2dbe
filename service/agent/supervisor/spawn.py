"""Starts a container's leader process in a new session, without a shell."""

import errno
import os
import resource
import shutil
import signal
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from ...wire.agent_protocol import ContainerExit
from ...wire.byte_escapes import unescape_bytes
from . import cgroups
from .messages import Spawn

# The exit codes that a shell uses.
CANNOT_RUN, NOT_FOUND = 126, 127

# Python ignores some of these, and the agent's parent may have ignored the others.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_EXHAUSTION_ERRNOS = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_DEFAULT_TMPDIR = "/tmp"
_MIN_SUPERVISOR_STACK = 2**22

# By resource, the soft and hard limits.
Rlimits = dict[int, tuple[int, int]]


class NotStartedError(Exception):
    """The container could not be started. `end` describes the failure."""

    def __init__(self, end: ContainerExit) -> None:
        self.end = end


def build_node_failure(id: str, error: OSError) -> ContainerExit:
    message = f"its node could not start it: {error}"
    return ContainerExit(id, message=message, lost=True, blame="node", never_started=True)


def spawn_process(spawn: Spawn, cgroup: Path | None, stdio: list[int]) -> tuple[int, int | None]:
    """Start the leader. Return its pid and, if exec may yet fail, a `read_launch_error` pipe."""
    if spawn.byte_escapes:
        spawn = _unescape_spawn(spawn)
    rlimits = _resolve_rlimits(spawn.rlimits)
    if spawn.account is None and cgroup is None and _can_inherit(rlimits, stdio):
        with _apply_temporarily(spawn.umask, rlimits):
            return _spawn_directly(spawn, stdio), None
    error_read_fd, error_write_fd = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    try:
        if not (pid := os.fork()):
            _exec_in_child(spawn, rlimits, cgroup, stdio, error_write_fd)
    except OSError:
        os.close(error_read_fd)
        raise
    finally:
        os.close(error_write_fd)
    return pid, error_read_fd


def read_launch_error(pipe: int) -> ContainerExit | None:
    """Return the failure that an exited child wrote to `pipe` before exec, or None."""
    with open(pipe, "rb", buffering=0) as file:
        data = file.read()
    return msgspec.msgpack.decode(data, type=ContainerExit) if data else None


def _unescape_spawn(spawn: Spawn) -> Spawn:
    def unescape_text(text: str) -> str:
        return os.fsdecode(unescape_bytes(text))

    return replace(
        spawn,
        command=tuple(map(unescape_text, spawn.command)),
        cwd=unescape_text(spawn.cwd),
        environment={
            unescape_text(name): unescape_text(value) for name, value in spawn.environment.items()
        },
    )


def _resolve_rlimits(requested: dict[str, int]) -> Rlimits:
    """Return the limits that differ from the supervisor's, each capped at its hard limit."""
    rlimits: Rlimits = {}
    for name, soft in requested.items():
        if (kind := getattr(resource, f"RLIMIT_{name.upper()}", None)) is None:
            raise ValueError(f"rlimits: {name[:80]!r} is not a resource limit on this node")
        current, hard = resource.getrlimit(kind)
        if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
            soft = hard
        if soft != current:
            rlimits[kind] = soft, hard
    return rlimits


def _can_inherit(rlimits: Rlimits, stdio: list[int]) -> bool:
    """Return whether the supervisor can run under `rlimits` for the length of a `posix_spawn`."""
    minimums = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_NOFILE: max(stdio) + 1,
        resource.RLIMIT_STACK: _MIN_SUPERVISOR_STACK,
    }
    return all(
        soft == resource.RLIM_INFINITY or (kind in minimums and soft >= minimums[kind])
        for kind, (soft, _) in rlimits.items()
    )


@contextmanager
def _apply_temporarily(umask: int | None, rlimits: Rlimits) -> Generator[None]:
    with ExitStack() as stack:
        if umask is not None:
            stack.callback(os.umask, os.umask(umask))
        for kind, limits in rlimits.items():
            stack.callback(resource.setrlimit, kind, resource.prlimit(0, kind, limits))
        yield


def _spawn_directly(spawn: Spawn, stdio: list[int]) -> int:
    """Start with `posix_spawn`, which copies no page tables and so is much faster than fork."""
    actions = [(os.POSIX_SPAWN_DUP2, fd, target_fd) for target_fd, fd in enumerate(stdio)]
    try:
        return os.posix_spawn(
            _prepare_exec(spawn),
            spawn.command,
            spawn.environment,
            file_actions=actions,
            setsid=True,
            setsigdef=_RESET_SIGNALS,
        )
    except OSError as error:
        raise NotStartedError(_build_exec_failure(spawn, error)) from None
    finally:
        os.chdir("/")


def _exec_in_child(
    spawn: Spawn, rlimits: Rlimits, cgroup: Path | None, stdio: list[int], error_write_fd: int
) -> NoReturn:
    """Set up the forked child and exec. On failure, write the exit to `error_write_fd`."""
    try:
        signal.set_wakeup_fd(-1)
        for signal_number in (*_RESET_SIGNALS, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        os.setsid()
        for target_fd, fd in enumerate(stdio):
            os.dup2(fd, target_fd)
        os.closerange(3, error_write_fd)
        os.closerange(error_write_fd + 1, os.sysconf("SC_OPEN_MAX"))
        if cgroup:
            cgroups.join_cgroup(cgroup)
        if account := spawn.account:
            # Otherwise the user could not open /dev/stdout.
            os.fchown(1, account.uid, account.gid)
            os.fchown(2, account.uid, account.gid)
            os.setgroups(account.groups)
            os.setgid(account.gid)
            os.setuid(account.uid)
        # After setuid, so that chdir is checked against the user's permissions.
        program = _prepare_exec(spawn)
        if spawn.umask is not None:
            os.umask(spawn.umask)
        for kind, limits in rlimits.items():
            resource.setrlimit(kind, limits)
        try:
            os.execve(program, spawn.command, spawn.environment)
        except OSError as error:
            raise NotStartedError(_build_exec_failure(spawn, error)) from None
    except NotStartedError as error:
        os.write(error_write_fd, msgspec.msgpack.encode(error.end))
    except OSError as error:
        os.write(error_write_fd, msgspec.msgpack.encode(build_node_failure(spawn.work.id, error)))
    except (MemoryError, ValueError) as error:
        end = ContainerExit(spawn.work.id, CANNOT_RUN, f"cannot run it: {error!r}", blame="request")
        os.write(error_write_fd, msgspec.msgpack.encode(end))
    finally:
        os._exit(CANNOT_RUN)


def _prepare_exec(spawn: Spawn) -> str:
    """Change to `spawn.cwd`, replace an unusable TMPDIR, and return the program's path."""
    name = spawn.command[0]
    try:
        os.chdir(spawn.cwd)
    except OSError as error:
        problem = f"cannot enter the directory {_format_path(spawn.cwd)}: {error.strerror}"
        raise NotStartedError(
            ContainerExit(spawn.work.id, CANNOT_RUN, problem, blame="request")
        ) from None
    tmpdir = spawn.environment.get("TMPDIR")
    if tmpdir and not os.access(f"{tmpdir}/.", os.W_OK | os.X_OK):
        spawn.environment["TMPDIR"] = _DEFAULT_TMPDIR
    if program := name if "/" in name else shutil.which(name, path=spawn.environment["PATH"]):
        return program
    problem = f"cannot run {_format_path(name)}: the program was not found on its PATH"
    raise NotStartedError(ContainerExit(spawn.work.id, NOT_FOUND, problem, blame="request"))


def _format_path(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")[:1000]


def _build_exec_failure(spawn: Spawn, error: OSError) -> ContainerExit:
    if error.errno in _EXHAUSTION_ERRNOS:
        return build_node_failure(spawn.work.id, OSError(error.errno, error.strerror))
    code = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN
    problem = f"cannot run {_format_path(spawn.command[0])}: {error.strerror}"
    return ContainerExit(spawn.work.id, code, problem, blame="request")
