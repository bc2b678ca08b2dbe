"""The schema of the log's tables after all migrations."""

from sqlalchemy import BigInteger, Column, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# It has one row, which a trigger advances to each inserted commit.
head = Table(
    "head",
    metadata,
    Column("format", Integer, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    # The head position at which this log was copied from another, if it was.
    Column("copied_at", BigInteger),
)


def _define_commit_table(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("first", BigInteger, nullable=False),
        Column("last", BigInteger, primary_key=True, autoincrement=False),
        Column("at", BigInteger, nullable=False),
        Column("hash", LargeBinary, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )


commits = _define_commit_table("commits")
# Each row is a range of archived commits. `at` and `hash` are those of its last commit.
segments = _define_commit_table("segments")

environments = Table(
    "environments",
    metadata,
    Column("key", Text, primary_key=True),
    Column("application", Text, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
)
