"""`clew verify`, `backup`, `restore`, `archive` and `salvage`."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated, TypeVar

import click

from ...client import Client
from ...common.paths import ADDRESS_FILE, TOKEN_FILE, get_default_data_directory
from ...wire.maintenance import ArchiveResult, CopyResult, VerificationReport, parse_head
from ...wire.time_parsing import parse_point_in_time
from ..options import DatabaseOption, DataOption, check_time_options, convert_store_errors
from ..output import Output, format_count
from ..parameters import Argument, Option

if TYPE_CHECKING:
    from ...storage.query_store import QueryStore

T = TypeVar("T")

DestinationArgument = Annotated[
    str,
    Argument(metavar="DEST", help="An empty directory or PostgreSQL database (its URL)."),
]

_SQL_VIEWS_NOTICE = (
    "The SQL views cannot read archived commits: use `clew events --json`, or the views"
    " unarchived_events and unarchived_attempts."
)


def verify_log(
    client: Client,
    out: Output,
    head: Annotated[
        str | None,
        Option(metavar="HASH", help="A head hash from an earlier run, which the log must contain."),
    ] = None,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Rebuild history and snapshots from the log.")
    ] = False,
    data: DataOption = None,
    database: DatabaseOption = None,
) -> None:
    """Check the hash chain, replay the log, and compare history with the replay."""
    expected_head = None if head is None else parse_head(head)

    async def run_offline(store: "QueryStore") -> VerificationReport:
        from ...maintenance.verify import verify_store

        return await verify_store(store, expected_head, rebuild)

    def run_online(client: Client) -> VerificationReport:
        return client.verify(head, rebuild=rebuild)

    verification = run_on_store_or_service(
        client, data, database, run_offline, run_online, allow_corruption=True
    )
    out.print_result(verification, *_describe_verification(verification))
    if not verification.ok:
        raise SystemExit(1)


def _describe_verification(verification: VerificationReport) -> list[str]:
    if verification.ok:
        snapshots = format_count(verification.snapshots, "snapshot")
        history_summary = (
            f"History agrees with it up to position {verification.history:,}, with {snapshots}."
        )
        return [
            f"The log is valid: {format_count(verification.position, 'event')} replayed.",
            history_summary if verification.history else "It has no history yet to compare.",
            f"Head: {verification.head}",
            "Store the head hash elsewhere: --head then detects a rewritten or truncated log.",
        ]
    lines = [
        f"The {f.part} is wrong at position {f.position}: {f.message}." for f in verification.faults
    ]
    if verification.faults[0].part == "log":
        return [*lines, "Restore a backup, or copy the valid prefix with `clew salvage`."]
    return [*lines, "The hash chain is intact. `clew verify --rebuild` rebuilds history from it."]


def back_up_log(
    client: Client,
    out: Output,
    destination: DestinationArgument,
    data: DataOption = None,
    database: DatabaseOption = None,
) -> None:
    """Copy the log to a directory or a database, even while the service runs."""
    import asyncio

    from ...client.remote_log import RemoteLog
    from ...maintenance.backup import copy_log

    async def run_offline(store: "QueryStore") -> CopyResult:
        return await copy_log(store.log, destination)

    def run_online(client: Client) -> CopyResult:
        return asyncio.run(copy_log(RemoteLog(client.session), destination))

    copy = run_on_store_or_service(client, data, database, run_offline, run_online)
    out.print_result(copy, *_describe_copy(copy), "To recover from it, use `clew restore`.")


def restore_log(
    out: Output,
    source: Annotated[
        str, Argument(metavar="BACKUP", help="The back_up_log's directory, or its database's URL.")
    ],
    data: Annotated[
        Path | None,
        Option("--data", metavar="DIR", help="The empty directory to restore_log to."),
    ] = None,
    database: Annotated[
        str | None,
        Option("--database", metavar="URL", help="The empty database to restore_log to."),
    ] = None,
) -> None:
    """Copy a backup into an empty store, which then starts paused."""
    import asyncio

    from ...maintenance.backup import parse_location
    from ...maintenance.restore import restore_backup
    from ...storage.location import Location

    if bool(data) == bool(database):
        raise click.BadParameter("give exactly one of them", param_hint="--data and --database")
    with convert_store_errors():
        copy = asyncio.run(
            restore_backup(parse_location(source), Location.from_options(data, database))
        )
    out.print_result(copy, *_describe_copy(copy), _describe_paused_start(copy))


def _describe_copy(copy: CopyResult) -> list[str]:
    return [
        f"Copied {format_count(copy.position, 'event')} to {copy.destination}.",
        f"Head: {copy.head}",
    ]


def _describe_paused_start(copy: CopyResult) -> str:
    option = "--database URL" if "://" in copy.destination else f"--data {quote(copy.destination)}"
    return f"`clew serve {option}` starts it paused, until an admin runs `clew resume`."


def archive_log(
    client: Client,
    out: Output,
    until: Annotated[
        str | None,
        Option(
            metavar="WHEN", help="Only commits before this time, position:N, or age such as 30d."
        ),
    ] = None,
    data: DataOption = None,
    database: DatabaseOption = None,
) -> None:
    """Compress the log's commits, which can still be searched, verified and recovered from."""
    check_time_options(until=until)
    point_in_time = (
        None if until is None else parse_point_in_time(until, "--until", time.time_ns() // 1000)
    )

    async def run_offline(store: "QueryStore") -> ArchiveResult:
        from ...audit.event_search import find_first_position
        from ...maintenance.archive import archive_offline

        end = None if point_in_time is None else await find_first_position(store, point_in_time)
        await store.close()
        return await archive_offline(store.location, end)

    archival = run_on_store_or_service(
        client, data, database, run_offline, lambda client: client.archive(until)
    )
    summary = (
        f"Archived {format_count(archival.events, 'event')}"
        f" in {format_count(archival.segments, 'segment')}:"
        f" {archival.bytes_before:,} bytes became {archival.bytes_after:,}."
    )
    out.print_result(
        archival,
        summary if archival.events else "There is nothing to archive.",
        f"The archive ends at position {archival.archived:,}.",
        *([_SQL_VIEWS_NOTICE] if archival.events else []),
    )


def salvage_log(
    out: Output,
    destination: DestinationArgument,
    data: DataOption = None,
    database: DatabaseOption = None,
) -> None:
    """Copy the valid prefix of a corrupt log, without modifying the original."""
    import asyncio

    from ...maintenance.salvage import salvage_log
    from ...storage.location import Location

    with convert_store_errors():
        copy = asyncio.run(
            salvage_log(
                Location.from_options(data or get_default_data_directory(), database), destination
            )
        )
    corruption = copy.damage or "no corruption was found"
    out.print_result(
        copy,
        f"{corruption[0].upper()}{corruption[1:]}.",
        *_describe_copy(copy),
        _describe_paused_start(copy),
    )


def run_on_store_or_service(
    client: Client,
    data: Path | None,
    database: str | None,
    run_offline: Callable[["QueryStore"], Awaitable[T]],
    run_online: Callable[[Client], T],
    allow_corruption: bool = False,
) -> T:
    """Call `run_offline` on the store at `data` or `database`, or else `run_online` on `client`.

    If a running service has locked `data`, call `run_online` with a client for that service.
    """
    with convert_store_errors():
        if not (data or database):
            return run_online(client)
        import asyncio

        from ...storage.locks import InUseError
        from ...storage.query_store import open_store

        async def run_on_store() -> T:
            async with open_store(data, database, allow_corruption=allow_corruption) as store:
                return await run_offline(store)

        try:
            return asyncio.run(run_on_store())
        except InUseError:
            if not (data and (data / ADDRESS_FILE).exists()) or database:
                raise
        url, token_file = (data / ADDRESS_FILE).read_text().strip(), data / TOKEN_FILE
        if url in client.session.login.urls and client.session.login.token:
            return run_online(client)
        with Client(
            url, token_file.read_text().strip() if token_file.exists() else None
        ) as owner_client:
            return run_online(owner_client)
