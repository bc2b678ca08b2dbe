"""Storage format 2: the format number, new SQL views, and a history that is rebuilt."""

from collections.abc import Collection

from alembic import op
from sqlalchemy import LargeBinary, column, table

# Alembic loads this file outside its package, so the import cannot be relative.
from clew.migrations import format_2_views  # pyright: ignore[reportMissingImports]

revision = "0002"
down_revision = "0001"

_HISTORY_TABLES = ("blocks", "postings", "names", "receipts", "snapshots", "spans")


def upgrade(parts: Collection[str]) -> None:
    if "log" in parts:
        _upgrade_log()
    if "history" in parts:
        _reset_history()


def _upgrade_log() -> None:
    # Format 0 marks an unfinished copy, which must stay unfinished.
    op.execute("UPDATE head SET format = 2 WHERE format = 1")
    connection = op.get_bind()
    for statement in format_2_views.build_statements(connection.dialect.name):
        connection.exec_driver_sql(statement)


def _reset_history() -> None:
    """Empty history, whose encodings have changed. The projector rebuilds it from the log."""
    for name in _HISTORY_TABLES:
        op.execute(table(name).delete())
    progress = table("progress", column("position"), column("hash", LargeBinary))
    op.execute(progress.update().values(position=0, hash=bytes(32)))
