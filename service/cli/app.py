"""The command registry. Only the invoked command is imported, to keep startup fast."""

from importlib import import_module
from inspect import getdoc
from typing import Any

import click

from .dependency_injection import bind_shared_options
from .foreign_spellings import FOREIGN_COMMANDS
from .main import BROKEN_PIPE_STATUS, INTERRUPTED_STATUS
from .options import CaOption, TokenOption, UrlOption
from .parameters import build_parameter
from .strict_options import check_options

# Each command's "module:function" in commands/, in the order of `clew --help`.
COMMANDS = {
    "serve": "serve:run_service",
    "agent": "agent:run_agent",
    "kubernetes": "kubernetes:run_kubernetes_controller",
    "run": "run:run_workload",
    "logs": "logs:show_logs",
    "status": "cluster:show_status",
    "dashboard": "dashboard:open_dashboard",
    "queues": "cluster:list_queues",
    "nodes": "nodes:list_nodes",
    "apps": "workloads:list_applications",
    "containers": "workloads:list_containers",
    "submit": "submit:submit_applications",
    "cancel": "workloads:cancel_workload",
    "move": "workloads:move_application",
    "renew": "workloads:renew_lease",
    "events": "events:list_events",
    "explain": "explain:explain_scheduling",
    "state": "state:show_state",
    "usage": "usage:show_usage",
    "history apps": "history:list_finished_applications",
    "history containers": "history:list_finished_containers",
    "history config": "history:list_config_changes",
    "history gpu": "history:list_gpu_allocations",
    "simulate": "simulate:simulate_trace",
    "what-if": "simulate:run_what_if",
    "scenario": "scenario:run_scenarios",
    "verify": "maintenance:verify_log",
    "backup": "maintenance:back_up_log",
    "restore": "maintenance:restore_log",
    "resume": "resume:resume_service",
    "archive": "maintenance:archive_log",
    "salvage": "maintenance:salvage_log",
    "container start": "reports:start_containers",
    "container release": "reports:release_containers",
    "container adopt": "submit:adopt_containers",
    "node add": "nodes:add_nodes",
    "node drain": "nodes:drain_node",
    "node undrain": "nodes:undrain_node",
    "node remove": "nodes:remove_node",
    "node heartbeat": "nodes:send_heartbeat",
    "node device": "nodes:set_device_health",
    "node foreign": "nodes:report_foreign",
    "config check": "config:check_config",
    "config apply": "config:apply_config",
    "config show": "config:show_config",
    "config import": "config:import_yarn",
    "token create": "auth:create_token",
    "token list": "auth:list_tokens",
    "token revoke": "auth:revoke_token",
    "token reset-admin": "auth:reset_admin_token",
    "login": "auth:log_in",
    "logout": "auth:log_out",
    "whoami": "auth:show_identity",
}
GROUPS = {
    "history": "List finished work, queue file changes and GPU allocations.",
    "container": "Report on containers that no agent runs.",
    "node": "Add, drain, remove and report on nodes.",
    "config": "Check, apply, show and import queue files.",
    "token": "Create, list, revoke and reset access tokens.",
}


class _StrictCommand(click.Command):
    """A command that validates its arguments with `check_options` before Click parses them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Shell completion parses unfinished command lines.
        if not ctx.resilient_parsing:
            check_options(ctx, args)
        return super().parse_args(ctx, args)


class _LazyGroup(_StrictCommand, click.Group):
    """A group that imports on demand the commands in `COMMANDS` that start with `prefix`."""

    def __init__(self, name: str, prefix: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self._prefix = prefix

    def list_commands(self, ctx: click.Context) -> list[str]:
        members = (
            command_path for command_path in COMMANDS if command_path.startswith(self._prefix)
        )
        return list(
            dict.fromkeys(
                command_path.removeprefix(self._prefix).split()[0] for command_path in members
            )
        )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        is_known = cmd_name in self.list_commands(ctx)
        return load_command(self._prefix + cmd_name) if is_known else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            if equivalent := FOREIGN_COMMANDS.get(self._prefix + args[0]):
                ctx.fail(f"No such command {args[0]!r}. Did you mean 'clew {equivalent}'?")
            # Click would suggest only commands that have been loaded.
            names = self.list_commands(ctx)
            raise click.NoSuchCommand(args[0], possibilities=names, ctx=ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        # For both, Click would exit with status 1, which here means that the request failed.
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED_STATUS)
        except BrokenPipeError:
            ctx.exit(BROKEN_PIPE_STATUS)


def load_command(command_path: str) -> click.Command:
    """Return the group or command at `command_path`, importing only its own module."""
    name = command_path.split()[-1]
    if summary := GROUPS.get(command_path):
        return _LazyGroup(name, f"{command_path} ", help=summary, short_help=summary)
    module_name, _, function_name = COMMANDS[command_path].partition(":")
    function = getattr(import_module(f".commands.{module_name}", __package__), function_name)
    description = getdoc(function) or ""
    callback, parameters = bind_shared_options(function)
    return _StrictCommand(
        name,
        context_settings=getattr(function, "context_settings", None),
        callback=callback,
        params=parameters,
        help=description,
        # Otherwise Click truncates the summary to one line.
        short_help=" ".join(description.partition("\n\n")[0].split()),
    )


app = _LazyGroup(
    "clew",
    "",
    help="Clew is an event-sourced cluster scheduler that records and explains every decision.",
    params=[
        build_parameter(name, annotation, None)
        for name, annotation in {"url": UrlOption, "token": TokenOption, "ca": CaOption}.items()
    ],
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
click.version_option(package_name="clew", message="clew %(version)s")(app)
