"""Injects a command's dependencies by parameter name, and adds the options that they need.

`client` is a `Client` for the service, and `out` is an `Output`. `source` is a client for history
queries: it reads from the service or, with --data or --database, from the store.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import click

from .field_errors import rename_fields
from .names import NAME_KINDS, require_known_names
from .options import (
    CaOption,
    DatabaseOption,
    DataOption,
    JsonOption,
    RetryOption,
    TokenOption,
    UrlOption,
    check_mutually_exclusive,
    convert_store_errors,
)
from .output import Output
from .parameters import build_parameter

if TYPE_CHECKING:
    from ..client import Client

# The annotation and the default value of each option.
_CONNECTION_OPTIONS = {
    "url": (UrlOption, None),
    "token": (TokenOption, None),
    "ca": (CaOption, None),
    "retry_for": (RetryOption, "3s"),
}
_OPTIONS_BY_DEPENDENCY: dict[str, dict[str, tuple[Any, object]]] = {
    "client": _CONNECTION_OPTIONS,
    "source": {
        "data": (DataOption, None),
        "database": (DatabaseOption, None),
        **_CONNECTION_OPTIONS,
    },
    "out": {"as_json": (JsonOption, False)},
}


def bind_shared_options(
    command: Callable[..., None],
) -> tuple[Callable[..., None], list[click.Parameter]]:
    """Return a Click callback that calls `command`, and the parameters that the callback takes."""
    declared = inspect.signature(command, eval_str=True).parameters
    injected = {name for name in declared if get_origin(declared[name].annotation) is not Annotated}
    command_options = {
        name: (p.annotation, p.default) for name, p in declared.items() if name not in injected
    }
    shared = {
        option: declaration
        for name, options in _OPTIONS_BY_DEPENDENCY.items()
        if name in injected
        for option, declaration in options.items()
    }

    def run_command(**arguments: Any) -> None:
        with ExitStack() as stack:
            is_offline = "source" in injected and bool(arguments["data"] or arguments["database"])
            client = None
            if is_offline:
                check_mutually_exclusive(url=arguments["url"], data=arguments["data"])
                check_mutually_exclusive(url=arguments["url"], database=arguments["database"])
                stack.enter_context(convert_store_errors())
                client = stack.enter_context(
                    _create_offline_client(arguments["data"], arguments["database"])
                )
            elif injected & {"client", "source"}:
                client = stack.enter_context(_create_client(arguments))
            names = {kind: arguments.get(kind) for kind in NAME_KINDS}

            @cache
            def check_names() -> None:
                if client:
                    require_known_names(client, **names)

            out = Output(arguments.get("as_json", False), client, not is_offline, check_names)
            stack.enter_context(rename_fields(_map_fields_to_options(click.get_current_context())))
            arguments |= {name: out if name == "out" else client for name in injected}
            command(**{name: arguments[name] for name in declared})

    return run_command, [
        build_parameter(name, *spec) for name, spec in (command_options | shared).items()
    ]


def _map_fields_to_options(context: click.Context) -> dict[str, str]:
    """Return the options that were given, keyed by parameter name, which is the API's field."""
    return {
        parameter.name: parameter.opts[0]
        for parameter in context.command.params
        if isinstance(parameter, click.Option) and context.params.get(parameter.name)
    }


def _create_client(arguments: dict[str, Any]) -> "Client":
    from ..client import Client

    # The same options may also precede the command name.
    root_options = click.get_current_context().find_root().params
    url, token, ca = (arguments[name] or root_options[name] for name in ("url", "token", "ca"))
    return Client(url, token, ca=ca, retry_for=arguments["retry_for"])


def _create_offline_client(data: Path | None, database: str | None) -> "Client":
    from ..audit.offline import OfflineClient

    return OfflineClient(data, database)
