"""Reads and upgrades the schema revision of a database."""

from collections.abc import Collection
from typing import Literal

from sqlalchemy import Connection, column, inspect, select, table

# Oldest first. They are listed here because importing Alembic would slow every start.
REVISIONS = ("0001", "0002")
# The storage format that the latest revision records in the head row.
FORMAT = 2

# On SQLite each part has a file of its own.
SchemaPart = Literal["log", "history"]

_VERSION = table("alembic_version", column("version_num"))


def read_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(_VERSION.name):
        return None
    return connection.scalar(select(_VERSION))


def upgrade(connection: Connection, parts: Collection[SchemaPart]) -> None:
    """Upgrade `parts` to the latest revision, inside a transaction that the caller holds."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "parts": parts})
    config.set_main_option("script_location", f"{__package__}:.")
    command.upgrade(config, "head")
    # Alembic reports success when an installation lacks the revisions' files.
    if read_revision(connection) != REVISIONS[-1]:
        raise RuntimeError("this installation of Clew lacks its migrations")
