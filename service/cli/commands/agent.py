"""`clew agent`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import click

from ....events.queue_config import DEFAULT_PARTITION
from ....events.specs import AGENT_DISCONNECTED_TAINT, PROBLEM_TAINT_KEY, Effect, Taint
from ...client import Client
from ...client.credentials import Login
from ...common.paths import get_default_data_directory
from ...wire.errors import InvalidError
from ...wire.quantities import (
    format_amount,
    format_resources,
    parse_duration,
    parse_size_option,
)
from ..options import PartitionOption, parse_pairs, parse_resource_options
from ..output import print_lines, print_stderr
from ..parameters import Option

if TYPE_CHECKING:
    from ...agent.agent import Agent, AgentOptions

ResourcesOption = Annotated[
    list[str] | None,
    Option(
        "--resources",
        metavar="NAME=N,…",
        help="The node's capacity. Overrides the detected amounts.",
    ),
]
_MIN_OUTPUT_BYTES = 2**16
# A DNS name or an IP address. An IPv6 address has at least two colons, and a port has one.
_HOST = re.compile(r"[\w.-]+|\[?[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,}(%[\w.-]+)?\]?")


def run_agent(
    client: Client,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The directory for its journal and containers' output."),
    ] = None,
    id: Annotated[
        str | None,
        Option(
            "--id",
            metavar="NAME",
            help="The node's id. Default: the token's node, or the host name.",
        ),
    ] = None,
    resources: ResourcesOption = None,
    label: Annotated[
        list[str] | None, Option(metavar="K=V", help="A label. May be repeated.")
    ] = None,
    taint: Annotated[
        list[str] | None, Option(metavar="K[=V][:EFFECT]", help="A taint. May be repeated.")
    ] = None,
    partition: PartitionOption = None,
    host: Annotated[
        str | None,
        Option(metavar="NAME", help="This machine's address, for the members of a gang."),
    ] = None,
    shared: Annotated[
        bool,
        Option(
            "--shared", help="Run every user's work under the run_agent's own non-root account."
        ),
    ] = False,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Read the token from this file.")
    ] = None,
    heartbeat_timeout: Annotated[
        str,
        Option(
            metavar="DURATION", help="The time without a heartbeat after which the node is lost."
        ),
    ] = "5m",
    output_limit: Annotated[
        str, Option(metavar="SIZE", help="The maximum output kept for one container.")
    ] = "128Mi",
    output_total: Annotated[
        str, Option(metavar="SIZE", help="The maximum output kept for all ended containers.")
    ] = "4Gi",
    # For test clusters, whose users have no accounts: like --shared, but for root too.
    single_account: Annotated[bool, Option("--single-account", hidden=True)] = False,
) -> None:
    """Run the node agent, which starts containers on this machine."""
    from ...agent.agent import AgentOptions
    from ...client.credentials import find_login

    login = client.session.login
    if token_file:
        if not (token := token_file.read_text("utf-8-sig", "replace").strip()):
            raise InvalidError(f"--token-file: {token_file} is empty")
        login = find_login(login.urls, token, login.ca)
    if host is not None and not _HOST.fullmatch(host):
        raise click.BadParameter(
            f"expected this machine's name or IP address, got {host!r}. "
            "The service's address goes in --url",
            param_hint="--host",
        )
    if (timeout := parse_duration(heartbeat_timeout, "--heartbeat-timeout")) < 0.1:
        raise click.BadParameter(
            f"it must be at least 100ms, got {heartbeat_timeout!r}",
            param_hint="--heartbeat-timeout",
        )
    options = AgentOptions(
        data or get_default_data_directory() / "agents",
        id,
        parse_resource_options(resources),
        parse_pairs(label, "--label"),
        tuple(map(_parse_node_taint, taint or ())),
        partition or DEFAULT_PARTITION,
        host,
        shared,
        timeout,
        _parse_output_size(output_limit, "--output-limit"),
        _parse_output_size(output_total, "--output-total"),
        single_account,
    )
    os.environ.pop("CLEW_TOKEN", None)
    _serve_until_stopped(login, options, is_data_root=data is None)


def parse_taint(text: str, option: str, default_effect: Effect | None) -> tuple[str, str, Any]:
    """Return the key, value and effect in `text`, whose format is `KEY[=VALUE][:EFFECT]`."""
    if "," in text:
        raise click.BadParameter(f"{text!r} has a comma: repeat the option", param_hint=option)
    pair, _, effect = text.partition(":")
    key, _, value = pair.partition("=")
    if not key or (effect and effect not in get_args(Effect)):
        expected = f"KEY[=VALUE][:{'|'.join(get_args(Effect))}]"
        raise click.BadParameter(f"expected {expected}, got {text!r}", param_hint=option)
    if value in get_args(Effect) and not effect:
        raise click.BadParameter(f"for an effect, write {key}:{value}", param_hint=option)
    if key.endswith("-"):
        message = f"{text!r} is kubectl's way to remove a taint: leave the option out instead"
        raise click.BadParameter(message, param_hint=option)
    return key, value, effect or default_effect


def describe_node(agent: "Agent") -> list[str]:
    return [
        f"Node {agent.id} offers {format_resources(agent.capacity)}.",
        *agent.describe_isolation(),
    ]


def _parse_node_taint(text: str) -> Taint:
    taint = Taint(*parse_taint(text, "--taint", "NoSchedule"))
    if taint.key in (AGENT_DISCONNECTED_TAINT.key, PROBLEM_TAINT_KEY):
        raise click.BadParameter(f"only the service sets {taint.key}", param_hint="--taint")
    return taint


def _parse_output_size(text: str, option: str) -> int:
    if (size := parse_size_option(text, option)) < _MIN_OUTPUT_BYTES:
        raise click.BadParameter(f"it must be at least 64Ki, got {text!r}", param_hint=option)
    return size


def _list_warnings(agent: "Agent", options: "AgentOptions") -> list[str]:
    """Return a warning for each setting in `options` that is valid but probably a mistake."""
    warnings = [
        f"--resources offers {name}={format_amount(name, agent.capacity[name])}, "
        f"but the agent may use only {format_amount(name, detected)}"
        for name, detected in agent.detected_capacity.items()
        if agent.capacity.get(name, 0) > detected
    ]
    if options.shared and os.geteuid() == 0:
        warnings.append("--shared has no effect for root: each container runs as its own user")
    if options.output_limit > options.output_total:
        warnings.append(
            "--output-limit exceeds --output-total, so a container's output may be removed "
            "as soon as it ends"
        )
    return warnings


def _serve_until_stopped(login: Login, options: "AgentOptions", *, is_data_root: bool) -> None:
    from ...agent.connection import serve_node
    from ...common.log_config import start_logging
    from ..daemon import run_until_stopped

    def print_startup_message(agent: "Agent") -> None:
        print_stderr(*(f"clew: {warning}" for warning in _list_warnings(agent, options)))
        print_lines(*describe_node(agent))
        sys.stdout.flush()

    start_logging("text", filter(None, [login.token]))
    run_until_stopped(
        lambda: serve_node(login, options, print_startup_message, is_data_root=is_data_root)
    )
