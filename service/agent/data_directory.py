"""Selects and locks the agent's data directory, which also stores the node id."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ..wire.errors import ConflictError, InvalidError
from ..wire.requests import Id
from .gpus import DEVICES_FILE
from .state_file import STATE_FILE
from .supervisor import output
from .supervisor.clock import read_boot_id
from .supervisor.journal import load_journal
from .supervisor.messages import JOURNAL_FILE, LOCK_FILE

AGENT_LOCK = "agent.lock"
NODE_ID_FILE = "node"

_DEFAULT_NAME = "default"
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs")


def find_default_directory(root: Path, node_id: str | None) -> Path:
    """Return the data directory under `root` for `node_id`.

    A directory that already stores this id is reused, whether or not `--id` was passed then.
    """
    expected_id = node_id or socket.gethostname()
    # On a network filesystem several machines may share `root`, and must not share a journal or a
    # node id.
    name = expected_id if node_id or _is_on_network_filesystem(root) else _DEFAULT_NAME
    preferred = root / name.replace("/", "_")
    if not preferred.exists():
        for directory in sorted(root.glob("*")):
            if _read_node_id(directory) == expected_id:
                return directory
    return preferred


def _is_on_network_filesystem(path: Path) -> bool:
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_FILESYSTEMS)


def lock_directory(directory: Path) -> int:
    """Create and lock `directory`, and return the descriptor that holds the lock."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if not any((directory / name).exists() for name in (AGENT_LOCK, LOCK_FILE)):
        for name in (output.OUTPUT_DIRECTORY, JOURNAL_FILE, NODE_ID_FILE, STATE_FILE, DEVICES_FILE):
            if (directory / name).exists():
                raise InvalidError(
                    f"{directory} is not an agent's data directory, and an agent would overwrite "
                    f"or delete {directory / name}: give --data a directory of its own"
                )
    lock_fd = os.open(directory / AGENT_LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock_fd)
        raise ConflictError(f"another agent is already using {directory}") from None
    return lock_fd


def resolve_node_id(directory: Path, requested_id: str | None) -> str:
    """Return the node id and store it in `directory`, so that it survives a hostname change."""
    last_id = _read_node_id(directory)
    id = requested_id or last_id or socket.gethostname()
    try:
        msgspec.convert(id, Id)
    except msgspec.ValidationError:
        raise InvalidError(
            f"{id[:80]!r} cannot be a node's id: use letters, digits and ._:@-"
        ) from None
    if id != last_id:
        _, entries = load_journal(directory / JOURNAL_FILE, read_boot_id())
        if last_id and entries:
            # The service would stop them as orphans of the new node, and lose their outcomes.
            raise ConflictError(
                f"{directory} has containers of node {last_id} that are running or unreported "
                f"({len(entries)}), so it cannot serve node {id}: "
                f"use --id {last_id}, or another --data"
            )
        (directory / NODE_ID_FILE).touch(0o600)
        (directory / NODE_ID_FILE).write_text(f"{id}\n")
    return id


def _read_node_id(directory: Path) -> str | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return (directory / NODE_ID_FILE).read_text().strip() or None
    return None
