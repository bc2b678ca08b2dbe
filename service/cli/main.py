"""The entry point of `clew`: process setup, and the exit status for each kind of error."""

import gc
import io
import os
import sys
from contextlib import suppress

from ..common.gc_tuning import GcProfile, configure_gc
from ..wire.errors import ClewError

# The statuses that a shell reports for a process killed by SIGINT and by SIGPIPE.
INTERRUPTED_STATUS, BROKEN_PIPE_STATUS = 130, 141


def main() -> None:
    configure_gc(GcProfile.COMMAND)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # User-supplied text may have characters that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run_command(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError as error:
        status = status or _report_error(error)
        # The interpreter would otherwise retry the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Skips the full garbage collection at interpreter exit.
    gc.freeze()
    sys.exit(status)


def run_command(arguments: list[str]) -> int:
    """Run `clew ARGUMENTS`, print any error, and return the exit status."""
    try:
        # Imports take most of a command's run time, so they are inside the KeyboardInterrupt
        # handler.
        from .app import app

        return app(arguments, prog_name="clew")
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
            return 1
        return exit.code or 0
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    except (ClewError, OSError) as error:
        return _report_error(error)


def _report_error(error: ClewError | OSError) -> int:
    """Print `error` on one line, and return the exit status for it."""
    from .formatting import escape_controls

    if isinstance(error, BrokenPipeError):
        return BROKEN_PIPE_STATUS
    if isinstance(error, ClewError):
        message = error.detail
    else:
        message = (f"{error.filename}: " if error.filename else "") + str(error.strerror or error)
    with suppress(OSError):
        print(escape_controls(f"clew: {message}"), file=sys.stderr)
    return 1
