"""Converts a `StartCommand` to a `Spawn`: the account, working directory and environment."""

import asyncio
import math
import os
import pwd
import socket
import time
from dataclasses import dataclass, field

from msgspec import Struct

from ..wire.agent_protocol import CREDENTIAL_VARIABLES, StartCommand
from .supervisor.messages import Refuse, Spawn, UnixAccount

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
# Time to live of a cached user database entry.
_USER_CACHE_SECONDS = 30
# A job that is submitted from inside another job must not inherit these.
_NON_INHERITED_VARIABLES = CREDENTIAL_VARIABLES | {
    "CLEW_GANG",
    "CLEW_GANG_RANK",
    "CLEW_GANG_SIZE",
    "CLEW_GANG_HOSTS",
}
# Without these, numerical libraries start a thread for each core of the machine.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
# Records the default thread count that a node set. A nested submission inherits it with the thread
# variables, which lets the next node distinguish an inherited default from a user's value.
_DEFAULT_THREADS_VARIABLE = "CLEW_THREADS"


class UserIdentity(Struct, frozen=True):
    """The Unix user that a container runs as."""

    name: str
    home: str
    # None if it is the agent's account, so that no setuid is needed.
    account: UnixAccount | None = None


def get_agent_identity() -> UserIdentity:
    try:
        entry = pwd.getpwuid(os.geteuid())
    except KeyError:
        return UserIdentity(str(os.geteuid()), os.environ.get("HOME", "/"))
    return UserIdentity(entry.pw_name, _get_home_directory(entry))


def _look_up_user(user: str) -> UserIdentity | None:
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        return None
    account = UnixAccount(entry.pw_uid, entry.pw_gid, os.getgrouplist(user, entry.pw_gid))
    return UserIdentity(
        user, _get_home_directory(entry), None if entry.pw_uid == os.geteuid() else account
    )


def _get_home_directory(entry: pwd.struct_passwd) -> str:
    return entry.pw_dir if os.path.isdir(entry.pw_dir) else "/"


def _get_thread_counts(environment: dict[str, str], cpu: float) -> dict[str, str]:
    """Return values for the thread count variables that the user has not set in `environment`."""
    inherited = environment.get(_DEFAULT_THREADS_VARIABLE)
    unset = [name for name in _THREAD_VARIABLES if environment.get(name, inherited) == inherited]
    if "OMP_NUM_THREADS" not in unset:
        # The other libraries fall back to it, so it must not be overridden through them.
        outer_count = environment["OMP_NUM_THREADS"].partition(",")[0]
        return {name: outer_count for name in unset if name in environment}
    count = str(max(1, math.floor(cpu)))
    return dict.fromkeys([*unset, _DEFAULT_THREADS_VARIABLE], count) if cpu else {}


@dataclass
class Launcher:
    """Authorizes `StartCommand`s and builds the supervisor's `Spawn` messages from them."""

    node_id: str
    output_limit: int
    cgroup_parent: str | None
    shared: bool
    is_root: bool
    agent_identity: UserIdentity = field(default_factory=get_agent_identity)
    _user_cache: dict[str, tuple[float, UserIdentity | None]] = field(default_factory=dict)

    @property
    def only_user(self) -> str | None:
        """The only non-admin user whose containers this node runs, or None for all users."""
        return None if self.is_root or self.shared else self.agent_identity.name

    async def build_spawn(self, start: StartCommand, gpus: list[str]) -> Spawn | Refuse:
        """Return the `Spawn` for `start`, or a `Refuse` if this node cannot run it as its user."""
        work = start.work
        if self.only_user not in (None, work.user) and not start.by_admin:
            return Refuse(
                work,
                f"node {self.node_id} runs only the work of {self.agent_identity.name} and admins",
            )
        identity = await self._resolve_user(work.user) if self.is_root else self.agent_identity
        if identity is None:
            return Refuse(work, f"node {self.node_id} has no account for user {work.user[:256]}")
        if start.environment is None:
            return Refuse(work, "its environment is missing from the store")
        cwd = os.path.join(identity.home, start.cwd) if start.cwd else identity.home
        requested_variables = {
            name: value
            for name, value in start.environment.items()
            if name not in _NON_INHERITED_VARIABLES
        }
        path = _DEFAULT_PATH if identity.account else os.environ.get("PATH", _DEFAULT_PATH)
        default_variables = {
            "PATH": path,
            "HOME": identity.home,
            "USER": identity.name,
            "LOGNAME": identity.name,
        }
        environment = (
            default_variables
            | requested_variables
            | _get_thread_counts(requested_variables, work.resources.get("cpu", 0))
        )
        environment |= {"PWD": cwd, "HOSTNAME": socket.gethostname()}
        environment |= self._build_clew_variables(start, gpus)
        return Spawn(
            work,
            start.command,
            cwd,
            environment,
            self.output_limit,
            identity.account,
            self.cgroup_parent,
            max_runtime=start.max_runtime,
            grace=start.grace,
            umask=start.umask,
            rlimits=start.rlimits,
            byte_escapes=start.byte_escapes,
        )

    async def _resolve_user(self, user: str) -> UserIdentity | None:
        expiry_time, identity = self._user_cache.get(user, (0, None))
        if identity is None or expiry_time < time.monotonic():
            # The lookup may block on the network (LDAP, NIS).
            identity = await asyncio.to_thread(_look_up_user, user)
            self._user_cache[user] = (time.monotonic() + _USER_CACHE_SECONDS, identity)
        return identity

    def _build_clew_variables(self, start: StartCommand, gpus: list[str]) -> dict[str, str]:
        work = start.work
        variables = {
            "CLEW_CONTAINER": work.id,
            "CLEW_APPLICATION": work.application,
            "CLEW_QUEUE": work.queue,
            "CLEW_USER": work.user,
            "CLEW_NODE": self.node_id,
            "CLEW_INDEX": str(start.index),
            "CLEW_COUNT": str(start.count),
            "CLEW_ATTEMPT": str(start.attempt),
            "CLEW_CPU": str(work.resources.get("cpu", 0)),
            "CLEW_MEMORY": str(work.resources.get("memory", 0)),
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        }
        if work.devices:
            # Otherwise CUDA numbers the devices by speed, which differs from nvidia-smi's order.
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        if gang := start.gang:
            variables |= {
                "CLEW_GANG": gang.name,
                "CLEW_GANG_RANK": str(gang.rank),
                "CLEW_GANG_SIZE": str(len(gang.hosts)),
                "CLEW_GANG_HOSTS": ",".join(gang.hosts),
            }
        return variables
