"""Parses the shell commands that a simulated agent supports, with the semantics of a real shell."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ....events.units import to_microseconds
from ..scenarios.backend import UnsupportedError

_STATEMENT = re.compile(
    r"sleep (?P<seconds>\d{1,9}(\.\d+)?)|exit (?P<status>\d{1,2}|1\d\d)|true|false"
    r"|(?P<trap>trap (''|\"\") TERM)"
)


class SimulatedCommand(NamedTuple):
    """The behavior of a process that receives no signal, and its response to SIGTERM."""

    # Microseconds.
    duration: int
    exit_code: int
    ignores_sigterm: bool


def parse_command(command: Sequence[str]) -> SimulatedCommand:
    """Parse one supported statement, or `sh -c` with several. Else raise `UnsupportedError`."""
    is_script = len(command) == 3 and tuple(command[:2]) == ("sh", "-c")
    duration, exit_code, ignores_sigterm = 0, 0, False
    for statement in command[2].split(";") if is_script else [" ".join(command)]:
        match = _STATEMENT.fullmatch(statement.strip())
        if match is None or (not is_script and (match["status"] or match["trap"])):
            raise UnsupportedError(
                f"a simulated agent cannot run {statement.strip()[:80]!r}: use sleep SECONDS, true "
                "or false, or sh -c with those, exit STATUS and trap '' TERM"
            )
        if match["status"]:
            return SimulatedCommand(duration, int(match["status"]), ignores_sigterm)
        duration += to_microseconds(float(match["seconds"] or 0))
        exit_code = int(match[0] == "false")
        ignores_sigterm |= bool(match["trap"])
    return SimulatedCommand(duration, exit_code, ignores_sigterm)
