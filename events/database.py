"""A connection to SQLite or PostgreSQL that raises every failure as `StoreError`.

In the `durable` mode, the database syncs each transaction to disk (fsync) before its commit
returns. `_PRAGMAS` and `_SESSION_SETUP` hold the settings that ensure this; a PostgreSQL server
must also keep its default, `fsync=on`, which a session cannot set.
"""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import orjson
from sqlalchemy import (
    ARRAY,
    URL,
    ClauseElement,
    ColumnElement,
    Connection,
    NullPool,
    Text,
    any_,
    bindparam,
    column,
    func,
    select,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine
from sqlalchemy.sql.compiler import SQLCompiler

from .log import StoreError
from .postgres_connection import connect_postgres
from .postgres_url import PostgresUrl

T = TypeVar("T")

# A SQLite file, or a PostgreSQL database.
DatabaseAddress = Path | PostgresUrl
# `read` is read-only. `cache` writes rebuildable data with no fsync for each commit. `durable`
# writes the log, with an fsync for each commit.
ConnectionMode = Literal["read", "cache", "durable"]
Row = Any

# `auto_vacuum` removes freed pages from the file immediately, so archiving shrinks the file and a
# page of zeros indicates corruption.
_WRITER_PRAGMAS = ("auto_vacuum=FULL", "journal_mode=WAL", "journal_size_limit=8388608")
_PRAGMAS: dict[ConnectionMode, tuple[str, ...]] = {
    "read": (),
    # History's rows are a few kilobytes long, and would leave small pages half empty.
    "cache": ("page_size=16384", *_WRITER_PRAGMAS, "synchronous=NORMAL", "cache_size=-8192"),
    "durable": (*_WRITER_PRAGMAS, "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"),
}
# A writer that is suspended inside a transaction must not block the next leader indefinitely.
_WRITER_TIMEOUTS = "SET lock_timeout = '10s'; SET idle_in_transaction_session_timeout = '5s'"
# Set after connecting, because connection poolers reject or drop startup parameters.
_SESSION_SETUP: dict[ConnectionMode, str] = {
    "read": "SET default_transaction_read_only = on",
    "cache": f"{_WRITER_TIMEOUTS}; SET synchronous_commit = off",
    # This overrides a weaker `synchronous_commit` of the role, the database or the server.
    "durable": f"""{_WRITER_TIMEOUTS}; SET client_min_messages = warning;
        SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit')
            WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)""",
}
# Seconds that a write to a PostgreSQL log may take, including its wait for a synchronous replica.
_COMMIT_TIMEOUT = 30.0
# Keyed by (is SQLite, is read-only).
_BEGIN_STATEMENTS = {
    (True, True): "BEGIN",
    (True, False): "BEGIN IMMEDIATE",
    (False, True): "BEGIN ISOLATION LEVEL REPEATABLE READ",
    (False, False): "BEGIN",
}
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class CorruptDatabaseError(StoreError):
    """The database file is corrupt at the SQLite level."""


def is_read_only(directory: Path) -> bool:
    return directory.is_dir() and not os.access(directory, os.W_OK)


class Database:
    """A lazily opened connection that reconnects after a failure. Statements are serialized."""

    def __init__(
        self, address: DatabaseAddress, mode: ConnectionMode, *, immutable: bool = False
    ) -> None:
        """Set `immutable` to read a SQLite file with no writer or WAL, without creating files."""
        self.address = address
        self.is_sqlite = isinstance(address, Path)
        self._mode: ConnectionMode = mode
        if isinstance(address, Path):
            query = {"mode": "ro" if mode == "read" else "rwc", "uri": "1"}
            # Without `immutable`, SQLite creates its -wal and -shm files even for a reader.
            if immutable or (is_read_only(address.parent) and not Path(f"{address}-wal").exists()):
                query["immutable"] = "1"
            name = f"file:{quote(os.fsencode(address.absolute()))}"
            url = URL.create("sqlite+aiosqlite", database=name, query=query)
            options = {}
        else:
            url = URL.create("postgresql+asyncpg")
            options = {"async_creator": lambda: self._connect_postgres(address)}
        self._engine = create_async_engine(
            url, poolclass=NullPool, isolation_level="AUTOCOMMIT", **options
        )
        self._replication_wait_cancelled = False
        self._connection: AsyncConnection | None = None
        self._driver: Any = None
        self._compiled: dict[ClauseElement, SQLCompiler] = {}
        self._lock = asyncio.Lock()
        self._transaction_task: asyncio.Task[Any] | None = None

    def __str__(self) -> str:
        return str(self.address)

    async def fetch_rows(self, statement: ClauseElement | str, **values: Any) -> Sequence[Row]:
        """Execute `statement` with the bind parameters in `values`, and return its rows.

        Compiled statements are cached by identity, so build `statement` once and reuse it. The
        driver is called directly, because SQLAlchemy's cursor makes three more round trips to
        aiosqlite's thread, which together cost as much as an fsync.
        """
        sql, arguments = self._bind_parameters(statement, values)
        async with self._acquire_connection():
            if self.is_sqlite:
                return await self._driver.execute_fetchall(sql, arguments)
            return await self._await_postgres(self._driver.fetch(sql, *arguments))

    async def execute(self, statement: ClauseElement | str, **values: Any) -> int:
        """Execute an INSERT, UPDATE or DELETE, and return the affected row count.

        `statement` is cached as in `fetch_rows`. Use this instead of RETURNING, which SQLite lacks
        before 3.35.
        """
        sql, arguments = self._bind_parameters(statement, values)
        async with self._acquire_connection():
            if self.is_sqlite:
                return (await self._driver.execute(sql, arguments)).rowcount
            command_tag = await self._await_postgres(self._driver.execute(sql, *arguments))
            return int(command_tag.rpartition(" ")[2])

    async def execute_many(self, statement: ClauseElement, rows: Sequence[Row]) -> None:
        """Execute `statement` once for each of `rows`, whose values are in parameter order."""
        if rows:
            async with self._acquire_connection():
                operation = self._driver.executemany(
                    self._compile_statement(statement).string, rows
                )
                await (operation if self.is_sqlite else self._await_postgres(operation))

    def _bind_parameters(
        self, statement: ClauseElement | str, values: dict[str, Any]
    ) -> tuple[str, list[Any]]:
        if isinstance(statement, str):
            return statement, []
        compiled = self._compile_statement(statement)
        parameters = compiled.construct_params(values)
        return compiled.string, [parameters[name] for name in compiled.positiontup or ()]

    async def _await_postgres(self, operation: Awaitable[T]) -> T:
        """Await `operation`. In the `durable` mode, raise `StoreError` after `_COMMIT_TIMEOUT`, or
        if the wait for a synchronous replica was cancelled.
        """
        if self._mode != "durable":
            return await operation
        # A cancel request would end the wait for the replica and make the commit visible to all
        # readers. When the connection is closed instead, the server keeps waiting.
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_COMMIT_TIMEOUT, self._driver.terminate)
        self._replication_wait_cancelled = False
        try:
            result = await operation
        except Exception as error:
            if loop.time() < timer.when() - 0.01:
                raise
            message = f"no commit within {_COMMIT_TIMEOUT:g} s; a synchronous replica may be down"
            raise StoreError(f"{self}: {message}") from error
        finally:
            timer.cancel()
        if self._replication_wait_cancelled:
            raise StoreError(f"{self}: the wait for a synchronous replica was cancelled")
        return result

    def _handle_notice(self, _: object, notice: Any) -> None:
        # After pg_cancel_backend the server reports success, and only this warning differs.
        if notice.server_source_function == "SyncRepWaitForLSN":
            self._replication_wait_cancelled = True

    async def _connect_postgres(self, url: PostgresUrl) -> Any:
        driver = await connect_postgres(url, cancel_on_timeout=self._mode != "durable")
        try:
            await driver.execute(_SESSION_SETUP[self._mode], timeout=_COMMIT_TIMEOUT)
        except BaseException:
            driver.terminate()
            raise
        if self._mode == "durable":
            driver.add_log_listener(self._handle_notice)
        return driver

    async def run_sync(self, function: Callable[[Connection], T]) -> T:
        """Call `function`, which uses SQLAlchemy's blocking API, in a transaction."""
        # The transaction covers DDL too.
        async with self.begin_transaction(), self._acquire_connection() as connection:
            # Alembic commits by itself unless SQLAlchemy knows of a transaction.
            if not connection.in_transaction():
                await connection.begin()
            return await connection.run_sync(function)

    def build_in_clause(
        self, expression: ColumnElement[Any], parameter_name: str
    ) -> ColumnElement[bool]:
        """Return `expression IN (list)` for a list of any length.

        Bind `parameter_name` to the result of `encode_list`.
        """
        if self.is_sqlite:
            return expression.in_(
                select(column("value")).select_from(func.json_each(bindparam(parameter_name)))
            )
        array_type = ARRAY(Text if isinstance(expression.type, Text) else expression.type)
        return expression == any_(bindparam(parameter_name, type_=array_type))

    def encode_list(self, values: Sequence[str] | Sequence[int]) -> Any:
        """Return `values` as the bind value for a clause from `build_in_clause`."""
        return orjson.dumps(values).decode() if self.is_sqlite else values

    @asynccontextmanager
    async def begin_transaction(self) -> AsyncIterator[None]:
        """Run this task's statements in one transaction: atomic writes, or a consistent read."""
        async with self._acquire_connection():
            self._transaction_task = asyncio.current_task()
            try:
                await self.fetch_rows(_BEGIN_STATEMENTS[self.is_sqlite, self._mode == "read"])
                yield
                await self.fetch_rows("COMMIT")
            except BaseException:
                try:
                    await self.fetch_rows("ROLLBACK")
                except StoreError:
                    await self._close_connection()
                raise
            finally:
                self._transaction_task = None

    async def close(self) -> None:
        async with self._lock:
            await self._close_connection()

    @asynccontextmanager
    async def _acquire_connection(self) -> AsyncIterator[AsyncConnection]:
        """Yield the connection under the lock, which this task already holds in a transaction."""
        if self._transaction_task is asyncio.current_task() and self._connection:
            with self._translate_errors():
                yield self._connection
            return
        async with self._lock:
            if self._connection and not self.is_sqlite and self._driver.is_closed():
                await self._close_connection()
            with self._translate_errors():
                yield self._connection or await self._open_connection()

    async def _open_connection(self) -> AsyncConnection:
        connection = self._connection = await self._engine.connect()
        try:
            self._driver = (await connection.get_raw_connection()).driver_connection
            if self.is_sqlite:
                await self._driver.executescript(
                    "".join(f"PRAGMA {pragma};" for pragma in _PRAGMAS[self._mode])
                )
        except BaseException:
            await self._close_connection()
            raise
        return connection

    async def _close_connection(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(DBAPIError, OSError):
                await connection.invalidate()
                await connection.close()

    def _compile_statement(self, statement: ClauseElement) -> SQLCompiler:
        compiled = self._compiled.get(statement)
        if compiled is None:
            compiled = statement.compile(self._engine.sync_engine)
            assert isinstance(compiled, SQLCompiler)
            self._compiled[statement] = compiled
        return compiled

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert driver and OS errors to `StoreError` or `CorruptDatabaseError`."""
        try:
            yield
        except Exception as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            is_driver_error = type(cause).__module__.startswith(
                ("sqlite3", "asyncpg", "sqlalchemy.dia")
            )
            if not (is_driver_error or isinstance(cause, OSError)):
                raise
            is_corrupt = getattr(cause, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_CODES
            message = str(cause) or type(cause).__name__
            raise (CorruptDatabaseError if is_corrupt else StoreError)(
                f"{self}: {message}"
            ) from error
