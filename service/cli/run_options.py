"""Converts the options of `clew run` into the fields of a request."""

import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import get_args

import click

from ...events.specs import Operator, Requirement, Toleration
from ..client import Client
from ..wire.agent_protocol import CREDENTIAL_VARIABLES
from ..wire.default_resources import compute_default_memory
from ..wire.quantities import (
    Quantity,
    format_amount,
    format_duration,
    is_bare_number,
    parse_amount_option,
    parse_positive_duration,
    parse_resources,
)
from .commands.agent import parse_taint
from .options import parse_pairs, parse_resource_options
from .output import print_stderr

# The default for memory is computed from at most this many nodes.
_MAX_SAMPLED_NODES = 200
_SCRIPT_HEADER_BYTES = 8192
_BATCH_DIRECTIVES = ("#SBATCH", "#PBS", "#BSUB")


def list_offered_resources(client: Client) -> set[str]:
    return set(client.cluster().capacity)


def parse_amounts(
    client: Client, resources: list[str] | None, named: Mapping[str, str | None]
) -> dict[str, Quantity]:
    """Merge --resources with the options in `named`, such as --cpu. Zeros are kept."""
    amounts = parse_resource_options(resources, lambda: list_offered_resources(client))
    for name, text in named.items():
        if text is not None:
            amount = parse_amount_option(name, text, f"--{name}")
            if amounts.setdefault(name, amount) != amount:
                raise click.BadParameter(f"--resources also gives {name}", param_hint=f"--{name}")
    return amounts


def add_default_amounts(client: Client, amounts: dict[str, Quantity], partition: str) -> list[str]:
    """Add the missing CPU and memory to `amounts`, and return them as options.

    Memory is proportional to the CPUs, on the node with the least memory per CPU.
    """
    defaults = [] if "cpu" in amounts else ["--cpu 1"]
    amounts.setdefault("cpu", 1)
    if "memory" not in amounts:
        cpu = parse_resources(amounts, "resources", keep_zeros=True)["cpu"]
        nodes = client.nodes(partition=partition, limit=_MAX_SAMPLED_NODES)
        agent_nodes = [node for node in nodes if node.agent]
        # While all are lost the command waits for one of them, and still needs a limit.
        usable_nodes = [node for node in agent_nodes if node.state != "lost"] or agent_nodes
        capacities = [node.capacity for node in usable_nodes]
        if memory := compute_default_memory(cpu, capacities):
            amounts["memory"] = memory
            defaults.append(f"--memory {format_amount('memory', memory)}")
    return defaults


def parse_duration_option(text: str | None, option: str) -> float | None:
    """Return the seconds in `text`. A bare number gets a notice, since in Slurm it is minutes."""
    seconds = parse_positive_duration(text, option)
    if text and seconds and is_bare_number(text):
        print_stderr(
            f"clew: {option} {text} is in seconds ({format_duration(seconds)}); "
            f"for minutes write {text}m"
        )
    return seconds


def parse_variables(items: list[str] | None) -> dict[str, str]:
    """Parse the items of --env. Unlike in labels, whitespace and commas are part of a value."""
    variables: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"expected NAME=VALUE, got {name!r}", param_hint="--env")
        if variables.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice", param_hint="--env")
        if name in CREDENTIAL_VARIABLES:
            print_stderr(
                f"clew: --env {name} is ignored: Clew's credentials never reach a container"
            )
        elif name == "CUDA_VISIBLE_DEVICES":
            print_stderr(
                f"clew: --env {name} is ignored: the node sets it to the GPUs that --gpu requests"
            )
    return variables


def parse_selector(items: list[str] | None) -> dict[str, str | list[str]]:
    return {key: values.split("|") for key, values in parse_pairs(items, "--selector").items()}


def parse_affinity(items: list[str] | None) -> tuple[tuple[Requirement, ...], ...]:
    return tuple(tuple(map(_parse_requirement, item.split(","))) for item in items or ())


def _parse_requirement(text: str) -> Requirement:
    match text.split():
        case [key, operator, *values] if operator in get_args(Operator):
            # kubectl's `zone NotIn (a)` would exclude a value that no node has.
            has_parentheses = any(value.strip("()") != value for value in values)
            takes_values = operator not in ("Exists", "DoesNotExist")
            if bool(values) == takes_values and not has_parentheses:
                return Requirement(key, operator, tuple(values))  # pyright: ignore[reportArgumentType]
    expected = "KEY In|NotIn VALUE..., KEY Gt|Lt NUMBER or KEY Exists|DoesNotExist"
    raise click.BadParameter(f"expected {expected}, got {text!r}", param_hint="--affinity")


def parse_tolerations(items: list[str] | None) -> tuple[Toleration, ...]:
    taints = (parse_taint(item, "--tolerate", None) for item in items or ())
    return tuple(
        Toleration(key, "Equal" if value else "Exists", value, effect)
        for key, value, effect in taints
    )


def warn_of_batch_directives(command: list[str], cwd: str) -> None:
    """Warn if the program, or the script that a shell is given, has another scheduler's options."""
    is_shell = os.path.basename(command[0]) in ("sh", "bash", "zsh") and len(command) > 1
    script = command[1] if is_shell else command[0]
    path = os.path.join(cwd, script)
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                header = file.read(_SCRIPT_HEADER_BYTES)
            for directive in _BATCH_DIRECTIVES:
                if f"\n{directive} ".encode() in b"\n" + header:
                    print_stderr(
                        f"clew: the {directive} lines of {script} are ignored: use options"
                    )


def warn_of_unread_input() -> None:
    """Warn if data is redirected to standard input, which the command does not receive."""
    with suppress(OSError, ValueError, ImportError):
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        has_data = stat.S_ISREG(status.st_mode) and status.st_size > 0
        if stat.S_ISFIFO(status.st_mode):
            from fcntl import ioctl
            from termios import FIONREAD

            has_data = any(ioctl(descriptor, FIONREAD, bytes(4)))
        if has_data:
            print_stderr(
                "clew: standard input is not passed to the command: it reads an empty input"
            )
