"""Starts a data directory's supervisor as a daemon, unless one is running.

The parent process exits once the socket is listening.
"""

import fcntl
import os
import resource
import socket
import sys
from pathlib import Path

from ...common.gc_tuning import freeze_objects
from . import output, processes
from .clock import read_boot_id
from .journal import Journal
from .loop import Supervisor
from .messages import JOURNAL_FILE, LOCK_FILE, SOCKET_FILE

# Each container needs up to four descriptors. Containers inherit this limit by default, and some
# programs iterate over the whole range.
_MAX_OPEN_FILES = 65536


def main(directory: Path) -> None:
    os.chdir(directory)
    lock_fd = os.open(LOCK_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    journal = Journal(directory / JOURNAL_FILE, read_boot_id())
    Path(output.OUTPUT_DIRECTORY).mkdir(0o700, exist_ok=True)
    Path(SOCKET_FILE).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET_FILE)
    os.chmod(SOCKET_FILE, 0o600)
    listener.listen()
    listener.setblocking(False)
    # Daemonize, so that killing the agent's process tree does not kill the supervisor.
    if os.fork():
        os._exit(0)
    os.ftruncate(lock_fd, 0)
    os.write(lock_fd, b"%d\n" % os.getpid())
    os.chdir("/")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))
    processes.call_prctl(processes.SET_CHILD_SUBREAPER, 1)
    freeze_objects()
    Supervisor(directory, listener, journal).run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
