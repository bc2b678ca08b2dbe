"""`clew serve`."""

import gc
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import click

from ...common.paths import DEFAULT_LISTEN, get_default_data_directory, get_login_path
from ...wire.admission_limits import Limits
from ...wire.errors import ClewError
from ..options import (
    LimitOverridesOption,
    convert_store_errors,
    parse_limit_options,
    parse_resource_options,
    prefix_errors_with_file,
    read_file,
)
from ..output import Output, format_count, print_stderr
from ..parameters import Option
from .agent import ResourcesOption, describe_node

if TYPE_CHECKING:
    from ...engine.commands.config import ApplyConfig
    from ...engine.state_reader import StateReader
    from ...server import RunningServer, ServerSettings

_PAUSED_NOTICE = (
    "Paused: the log was restored, and may lack events. Nothing starts, and only node tokens and "
    "the new admin token work, until an admin has reviewed it with `clew resume`."
)


def run_service(
    out: Output,
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The data directory. [env: CLEW_DATA]"),
    ] = None,
    database: Annotated[
        str | None,
        Option(metavar="URL", envvar="CLEW_DATABASE", help="Store the log in this database."),
    ] = None,
    listen: Annotated[
        str,
        Option(
            metavar="HOST:PORT",
            envvar="CLEW_LISTEN",
            help="Listen address. Port 0 selects a free port.",
        ),
    ] = DEFAULT_LISTEN,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="A queue file, applied if changed since the last start."),
    ] = None,
    local_node: Annotated[
        bool, Option("--local-node", help="Also run containers on this machine.")
    ] = False,
    resources: ResourcesOption = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
    behind_proxy: Annotated[
        bool,
        Option(
            "--behind-proxy",
            help="Allow a non-loopback address without TLS, which a proxy terminates.",
        ),
    ] = False,
    read_only: Annotated[
        bool, Option("--read-only", help="Serve a log, such as a backup, without writing to it.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Serve a moved log immediately, with no pause for review.")
    ] = False,
    limit: LimitOverridesOption = None,
    access_log: Annotated[bool, Option("--access-log", help="Log every request.")] = False,
    log_format: Annotated[
        Literal["text", "json"],
        Option(envvar="CLEW_LOG_FORMAT", help="Format of the log messages on standard error."),
    ] = "text",
) -> None:
    """Run the scheduler."""
    if bool(tls_cert) != bool(tls_key):
        raise click.BadParameter("give both or neither", param_hint="--tls-cert and --tls-key")
    if resources and not local_node:
        raise click.BadParameter("it has no effect without --local-node", param_hint="--resources")
    if local_node and sys.platform != "linux":
        print_stderr("clew: there is no local node, since an agent runs only on Linux")
        local_node = False
    if read_only and (config or local_node or resume):
        raise click.BadParameter(
            "it cannot be combined with --config, --local-node or --resume",
            param_hint="--read-only",
        )
    limits = parse_limit_options(limit)
    # Nothing is written before the event loop starts, so until then SIGTERM can exit immediately.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.disable()
    from ...agent.agent import AgentOptions
    from ...api import listener
    from ...common.log_config import start_logging
    from ...server import ServerSettings

    data = (data or get_default_data_directory()).absolute()
    node = AgentOptions(data / "node", resources=parse_resource_options(resources))
    settings = ServerSettings(
        data=data,
        local_node=node if local_node else None,
        database=database,
        limits=limits,
        config=read_config(config, limits) if config else None,
        listener=listener.open_listener(listen, tls_cert, tls_key, behind_proxy),
        # Removed from the environment, so that no child process inherits it.
        admin_token=os.environ.pop("CLEW_ADMIN_TOKEN", "").strip() or None,
        access_log=access_log,
        read_only=read_only,
        resume=resume,
    )
    start_logging(log_format, filter(None, [settings.admin_token]))
    _raise_open_file_limit()
    with convert_store_errors():
        _serve_until_stopped(settings, out)


def read_config(path: Path, limits: Limits) -> "ApplyConfig":
    from ...config.queue_file import parse_queue_file
    from ...engine.commands.config import ApplyConfig

    data = read_file(path, limits.config_bytes)
    with prefix_errors_with_file(path):
        file = parse_queue_file(data, limits, allow_misspelled_resources=True)
    return ApplyConfig(data.decode("utf-8-sig"), file.config, file.warnings, from_file=True)


def _raise_open_file_limit() -> None:
    import resource

    # Each connection is an open file, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _serve_until_stopped(settings: "ServerSettings", out: Output) -> None:
    from ....events.log import FencedError
    from ...common.gc_tuning import GcProfile, collect_periodically, configure_gc
    from ...server import run_read_only_server, run_server
    from ..daemon import run_until_stopped

    async def serve_with_failover() -> None:
        while True:
            try:
                return await serve_as_leader()
            except FencedError:
                if not settings.database:
                    raise
                # The fenced leader's state is now unreachable: let the collector free it.
                gc.unfreeze()

    def enter_standby() -> None:
        configure_gc(GcProfile.SERVICE)
        url = settings.listener.url
        out.print_result(
            {"url": url, "standby": True}, f"Clew is standing by at {url}: another leads"
        )
        sys.stdout.flush()

    async def serve_as_leader() -> None:
        service = (
            run_read_only_server(settings)
            if settings.read_only
            else run_server(settings, enter_standby)
        )
        async with service as running:
            configure_gc(GcProfile.SERVICE, freeze=True)
            _print_startup_message(settings, running, out)
            await collect_periodically(running.engine_task, running.service.engine)

    run_until_stopped(serve_with_failover)


def _print_startup_message(
    settings: "ServerSettings", running: "RunningServer", out: Output
) -> None:
    from ...storage.location import Location

    engine, agent = running.service.engine, running.local_node
    url, cluster = settings.listener.url, engine.cluster
    nodes = format_count(len(cluster.nodes), "node")
    containers = format_count(len(cluster.containers), "container")
    is_paused = cluster.paused_at is not None and not settings.read_only
    location = Location.from_options(settings.data, settings.database)
    out.print_result(
        {
            "url": url,
            "data": str(settings.data),
            "position": engine.durable_position,
            "paused": is_paused,
        },
        f"Clew is serving at {url}" + (", read only" if settings.read_only else ""),
        f"Data in {location}: position {engine.durable_position:,}, {nodes}, {containers}",
        *(describe_node(agent) if agent else ()),
        *([_PAUSED_NOTICE] if is_paused else []),
        "Next, in another terminal:",
        *(f"  {line}" for line in _suggest_next_commands(settings, engine)),
        f"  {get_clew_command()} dashboard",
    )
    sys.stdout.flush()


def _suggest_next_commands(settings: "ServerSettings", engine: "StateReader") -> list[str]:
    from ...engine.commands.tokens import authenticate_token

    url, token_file = settings.listener.url, settings.token_file
    action = "run -- echo hello" if settings.local_node else "status"
    if engine.cluster.paused_at is not None and not settings.read_only:
        action = "resume"
    first_command = f"{get_clew_command()} {action}"
    try:
        authenticate_token(engine.cluster, token_file.read_text().strip(), engine.clock.now())
    except (OSError, ValueError, ClewError):
        # The token file is missing or invalid, and `clew login` prompts for a token.
        return [f"{get_clew_command()} login {url}", first_command]
    has_other_login = get_login_path().exists() or os.environ.keys() & {
        "CLEW_URL",
        "CLEW_TOKEN",
        "CLEW_DATA",
    }
    if settings.data == get_default_data_directory() and not (
        has_other_login or settings.read_only
    ):
        return [first_command]
    return [
        f"export CLEW_URL={url} CLEW_TOKEN=$(cat {shlex.quote(str(token_file))})",
        first_command,
    ]


def get_clew_command() -> str:
    """Return a shell command that runs this program from any terminal."""
    program = Path(sys.argv[0]).absolute()
    if program.suffix == ".py":
        return f"{shlex.quote(sys.executable)} -m clew.service.cli"
    # A virtual environment that is active here may not be active in another terminal.
    on_path = shutil.which("clew") == str(program) and "VIRTUAL_ENV" not in os.environ
    return "clew" if on_path else shlex.quote(str(program))
