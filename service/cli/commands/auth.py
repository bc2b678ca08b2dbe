"""`clew token`, `login`, `logout` and `whoami`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import click

from ....events.specs import Role
from ...client import Client
from ...client.credentials import Login, parse_urls, save_login
from ...common.paths import get_default_data_directory, get_login_path
from ...wire.errors import InvalidError, NotFoundError
from ...wire.quantities import is_bare_number
from ...wire.time_parsing import check_future_time_option
from ..columns import TOKEN_COLUMNS
from ..field_errors import rename_fields
from ..names import format_suggestion
from ..options import CaOption, TokenOption, convert_store_errors, split_commas
from ..output import Output, print_stderr
from ..parameters import Argument, Option


def create_token(
    client: Client,
    out: Output,
    name: Annotated[str | None, Argument(metavar="USER", help="The token's user.")] = None,
    user: Annotated[
        str | None, Option("--user", metavar="USER", help="The same as the argument.")
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(
            "--group", "--groups", metavar="GROUP", help="A group of the user. May be repeated."
        ),
    ] = None,
    role: Annotated[
        Role | None, Option(help="The token's role. [default: user, or node with --node]")
    ] = None,
    node: Annotated[
        str | None, Option(metavar="ID", help="The node that the token is for.")
    ] = None,
    expires: Annotated[
        str | None,
        Option(metavar="WHEN", help="A duration such as 90d, or a date or time. [default: never]"),
    ] = None,
) -> None:
    """Create a token and print its secret, which cannot be shown again."""
    if (name and user) or not (name or user or node):
        raise click.BadParameter("name one user, or a --node", param_hint="USER")
    if (owner := name or user) and (owner != owner.strip()):
        raise click.BadParameter(f"{owner!r} has spaces around it", param_hint="USER")
    check_future_time_option(expires, "--expires")
    role = role or ("node" if node else "user")
    with rename_fields({"node": "--node", "groups": "--group", "user": "USER"}):
        issued = client.create_token(
            name or user, groups=split_commas(group), role=role, node=node, expires=expires
        )
    if expires and is_bare_number(expires):
        print_stderr(f"clew: --expires {expires} is in seconds; for days write {expires}d")
    if not out.as_json:
        print_stderr(f"Created {issued.id}, with the role {role}. Its secret is shown only once:")
    out.print_result(issued, issued.token or "")


def list_tokens(client: Client, out: Output) -> None:
    """List the tokens that have not been revoked."""
    out.print_table(client.tokens(), TOKEN_COLUMNS, "No tokens.")


def revoke_token(
    client: Client,
    out: Output,
    id: Annotated[str, Argument(help="A token id from `clew token list`.")],
) -> None:
    """Revoke a token immediately."""
    if id.startswith("clew_"):
        # It would otherwise be sent in a URL, and repeated in the error message.
        raise click.BadParameter(
            "expected a token's id from `clew token list`, not its secret", param_hint="ID"
        )
    try:
        client.revoke_token(id)
    except NotFoundError as error:
        tokens = list(client.tokens())
        if user_token_ids := [token.id for token in tokens if token.user == id]:
            error.detail += f" (that user has {', '.join(user_token_ids)})"
        else:
            error.detail += format_suggestion(id, (token.id for token in tokens))
        raise
    out.print_result({"id": id}, f"Revoked {id}.")


def reset_admin_token(
    out: Output,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The stopped service's data directory.")
    ] = None,
    database: Annotated[
        str | None,
        Option(
            metavar="URL", envvar="CLEW_DATABASE", help="The stopped service's PostgreSQL database."
        ),
    ] = None,
) -> None:
    """Create a new admin token for a stopped service, from its files or database."""
    import asyncio

    from ... import server

    if not (data or database):
        raise click.BadParameter("at least one is required", param_hint="--data or --database")
    with convert_store_errors():
        path = asyncio.run(server.reset_admin_token(data or get_default_data_directory(), database))
    out.print_result(
        {"token_file": str(path)},
        f"A new admin token is in {path}.",
        "Earlier admin tokens stay valid until revoked: see `clew token list`.",
    )


def show_identity(client: Client, out: Output) -> None:
    """Show the user, role and groups of the current token."""
    identity = client.whoami()
    fields = {
        "user": identity.user,
        "role": identity.role,
        "groups": identity.groups,
        "node": identity.node,
    }
    out.print_fields(identity, fields | {"service": client.session.url})


def log_in(
    out: Output,
    url: Annotated[str, Argument(help="The service's URL, or a comma-separated list.")],
    token: TokenOption = None,
    ca: CaOption = None,
) -> None:
    """Verify a token, and save it with the service's URL for later commands.

    With no --token or CLEW_TOKEN, it is prompted for or read from standard input.
    """
    urls, root_options = parse_urls(url), click.get_current_context().find_root().params
    token = str(
        token or root_options["token"] or os.environ.get("CLEW_TOKEN") or _prompt_for_token()
    )
    ca_path = ca or root_options["ca"] or os.environ.get("CLEW_CA")
    ca_path = os.path.abspath(ca_path) if ca_path else None
    with Client(urls, token, ca=ca_path, retry_for=3) as client:
        identity = client.whoami()
    path = save_login(Login(urls, token.strip(), ca_path))
    for variable, saved_value in (("CLEW_URL", ",".join(urls)), ("CLEW_TOKEN", token.strip())):
        if os.environ.get(variable, "").strip().rstrip("/") not in ("", saved_value):
            print_stderr(
                f"clew: {variable} is set to another value, and overrides this login: unset it"
            )
    out.print_result(
        identity,
        f"Signed in to {', '.join(urls)} as {identity.user} ({identity.role}). Saved in {path}.",
    )


def _prompt_for_token() -> str:
    if sys.stdin.isatty():
        return click.prompt("Token", hide_input=True, err=True)
    if token := sys.stdin.buffer.readline(5000).decode("utf-8-sig", "replace").strip():
        return token
    raise InvalidError("no token was given: use --token, CLEW_TOKEN or standard input")


def log_out(out: Output) -> None:
    """Delete the saved login. The token itself stays valid."""
    was_saved = get_login_path().exists()
    get_login_path().unlink(missing_ok=True)
    if os.environ.get("CLEW_TOKEN"):
        print_stderr("clew: CLEW_TOKEN is set, and later commands still use it")
    out.print_result({}, "Signed out." if was_saved else "No login was saved.")
