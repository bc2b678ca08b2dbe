"""History's tables, as of the latest migration."""

from sqlalchemy import BigInteger, Column, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# One row: the last commit that is projected into the other tables.
progress = Table(
    "progress",
    metadata,
    Column("position", BigInteger, nullable=False),
    Column("hash", LargeBinary, nullable=False),
)

# See event_blocks.py. `at` is the time of a block's first event, and `ended` has its summaries.
blocks = Table(
    "blocks",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("at", BigInteger, nullable=False, index=True),
    Column("entries", LargeBinary, nullable=False),
    Column("ended", LargeBinary, nullable=False),
)

# See inverted_index.py. `era` is the segment number. It leads the primary key, so that a batch
# writes only at the end of the table.
postings = Table(
    "postings",
    metadata,
    Column("era", Integer, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("offsets", LargeBinary, nullable=False),
)

# By id: a container's serial, or 0 for an application, and the position of its end event. The only
# live entries are containers whose ids do not end in their serials.
names = Table(
    "names",
    metadata,
    Column("id", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False),
    Column("ended", BigInteger),
)

# Idempotency records.
receipts = Table(
    "receipts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("at", BigInteger, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
)

# `cuts` has the usage recorder's split points.
snapshots = Table(
    "snapshots",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("hash", LargeBinary, nullable=False),
    Column("cuts", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

# See usage_intervals.py. A row has the intervals that ended between the previous snapshot and the
# one at `position`.
spans = Table(
    "spans",
    metadata,
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("earliest", BigInteger, nullable=False),
    Column("latest", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),
)
