"""The log, its SQL views, and history."""

from collections.abc import Collection

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text

revision = "0001"
down_revision = None

# In SQLite only an INTEGER primary key is the rowid, which needs no separate index.
_POSITION = BigInteger().with_variant(Integer, "sqlite")

_MOVE_HEAD = "UPDATE head SET position = NEW.last, hash = NEW.hash;"
_SQLITE_TRIGGER = (f"CREATE TRIGGER move_head AFTER INSERT ON commits BEGIN {_MOVE_HEAD} END",)
_POSTGRES_TRIGGER = (
    "CREATE FUNCTION move_head() RETURNS trigger LANGUAGE plpgsql"
    f" AS $$ BEGIN {_MOVE_HEAD} RETURN NULL; END $$",
    "CREATE TRIGGER move_head AFTER INSERT ON commits FOR EACH ROW EXECUTE FUNCTION move_head()",
)

# Omitted from `details`: fields that have a column, then secrets and internal fields. A message may
# quote a command or its output.
_OMITTED_FIELDS = (
    *("type", "application", "container", "containers", "node", "nodes"),
    *("hash", "fingerprint", "first_generated", "launch", "config", "message"),
)
_INSTANT_FIELDS = ("deadline", "expires", "refused_until")


def upgrade(parts: Collection[str]) -> None:
    if "log" in parts:
        _create_log()
    if "history" in parts:
        _create_history()


def _make_key_column(name: str) -> Column[int]:
    return Column(name, _POSITION, primary_key=True, autoincrement=False)


def _make_integer_column(name: str, index: bool = False) -> Column[int]:
    return Column(name, BigInteger, nullable=False, index=index)


def _make_binary_column(name: str) -> Column[bytes]:
    return Column(name, LargeBinary, nullable=False)


def _create_log() -> None:
    head = op.create_table(
        "head",
        Column("format", Integer, nullable=False),
        _make_integer_column("epoch"),
        _make_integer_column("position"),
        _make_binary_column("hash"),
        Column("copied_at", BigInteger),
    )
    op.bulk_insert(head, [{"format": 1, "epoch": 0, "position": 0, "hash": bytes(32)}])
    for name in ("commits", "segments"):
        op.create_table(
            name,
            _make_integer_column("first"),
            _make_key_column("last"),
            _make_integer_column("at"),
            _make_binary_column("hash"),
            _make_binary_column("body"),
        )
    op.create_table(
        "environments",
        Column("key", Text, primary_key=True),
        Column("application", Text, nullable=False, index=True),
        _make_binary_column("body"),
    )
    connection = op.get_bind()
    if connection.dialect.name == "sqlite":
        statements = (*_SQLITE_TRIGGER, _build_sqlite_events())
    else:
        statements = (*_POSTGRES_TRIGGER, _build_postgres_events())
    for statement in (*statements, _ATTEMPTS):
        connection.exec_driver_sql(statement)


def _create_history() -> None:
    progress = op.create_table(
        "progress", _make_integer_column("position"), _make_binary_column("hash")
    )
    op.bulk_insert(progress, [{"position": 0, "hash": bytes(32)}])
    op.create_table(
        "blocks",
        _make_key_column("number"),
        _make_integer_column("at", index=True),
        _make_binary_column("entries"),
        _make_binary_column("ended"),
    )
    op.create_table(
        "postings",
        Column("era", Integer, primary_key=True),
        Column("key", Text, primary_key=True),
        _make_binary_column("offsets"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "names",
        Column("id", Text, primary_key=True),
        _make_integer_column("serial"),
        Column("ended", BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "receipts",
        Column("key", Text, primary_key=True),
        _make_integer_column("at", index=True),
        _make_binary_column("body"),
    )
    op.create_table(
        "snapshots",
        _make_key_column("position"),
        _make_binary_column("hash"),
        _make_binary_column("cuts"),
        _make_binary_column("body"),
    )
    op.create_table(
        "spans",
        _make_key_column("position"),
        _make_integer_column("earliest"),
        _make_integer_column("latest"),
        _make_binary_column("body"),
    )


def _format_sqlite_time(microseconds: str) -> str:
    return (
        f"strftime('%Y-%m-%dT%H:%M:%S', {microseconds} / 1000000, 'unixepoch')"
        f" || printf('.%06dZ', {microseconds} % 1000000)"
    )


def _build_sqlite_events() -> str:
    omitted = ", ".join(f"'$.{name}'" for name in _OMITTED_FIELDS)
    times = ", ".join(
        f"'$.{name}', " + _format_sqlite_time(f"json_extract(event, '$.{name}')")
        for name in _INSTANT_FIELDS
    )
    # The lists of a batch event are zipped by grouping, since indexing would take quadratic time.
    # Each OFFSET keeps SQLite from recomputing a record's columns for every container.
    return f"""
CREATE VIEW events AS
SELECT r.position + m.key AS position, r.at, r.type, r.cause_kind, r.cause_name, r.application,
       coalesce(json_extract(m.value, '$[0]'), r.container) AS container,
       coalesce(json_extract(m.value, '$[1]'), r.node) AS node,
       nullif(json_extract(m.value, '$[2]'), '[]') AS devices, r.details
FROM (
    SELECT position, {_format_sqlite_time("at")} AS at, cause_kind, cause_name, event,
           json_extract(event, '$.type') AS type,
           json_extract(event, '$.application') AS application,
           json_extract(event, '$.container') AS container,
           json_extract(event, '$.node') AS node,
           json_replace(
               json_remove(
                   event, {omitted},
                   iif(json_type(event, '$.containers') IS NULL, '$.nodes', '$.devices')
               ),
               {times}
           ) AS details
    FROM (
        SELECT json_extract(value, '$[0]') AS position, json_extract(value, '$[1]') AS at,
               json_extract(value, '$[2][0]') AS cause_kind,
               json_extract(value, '$[2][1]') AS cause_name,
               json_extract(value, '$[3]') AS event
        FROM commits, json_each(CAST(commits.body AS TEXT)) LIMIT -1 OFFSET 0
    ) LIMIT -1 OFFSET 0
) AS r, json_each(iif(json_type(r.event, '$.containers') IS NULL, '[[]]', (
    SELECT json_group_array(json_array(container, node, json(devices))) FROM (
        SELECT max(container) AS container, max(node) AS node, max(devices) AS devices FROM (
            SELECT key, value AS container, NULL AS node, NULL AS devices
            FROM json_each(r.event, '$.containers')
            UNION ALL SELECT key, NULL, value, NULL FROM json_each(r.event, '$.nodes')
            UNION ALL SELECT key, NULL, NULL, value FROM json_each(r.event, '$.devices')
        ) GROUP BY key ORDER BY key
    )
))) AS m
"""


def _format_postgres_time(microseconds: str) -> str:
    return (
        f"to_char(timestamp 'epoch' + ({microseconds})::bigint * interval '1 microsecond',"
        """ 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"""
    )


def _build_postgres_events() -> str:
    omitted = ",".join(_OMITTED_FIELDS)
    times = ", ".join(
        f"'{name}', " + _format_postgres_time(f"event->>'{name}'") for name in _INSTANT_FIELDS
    )
    # jsonb rejects NUL, so its escape becomes that of the replacement character.
    return rf"""
CREATE VIEW events AS
SELECT r.position + coalesce(m.number, 1) - 1 AS position, r.at, r.type, r.cause_kind,
       r.cause_name, r.application, coalesce(m.container, r.container) AS container,
       coalesce(m.node, r.node) AS node, nullif(m.devices, '[]') AS devices, r.details
FROM (
    SELECT (value->>0)::bigint AS position, {_format_postgres_time("value->>1")} AS at,
           value->2->>0 AS cause_kind, value->2->>1 AS cause_name, event,
           event->>'type' AS type, event->>'application' AS application,
           event->>'container' AS container, event->>'node' AS node,
           (event - '{{{omitted}}}'::text[]
                - CASE WHEN event->'containers' IS NULL THEN 'nodes' ELSE 'devices' END)
               || jsonb_strip_nulls(jsonb_build_object({times})) AS details
    FROM commits,
         jsonb_array_elements(
             replace(convert_from(body, 'UTF8'), '\u0000', '\ufffd')::jsonb
         ) AS records(value),
         LATERAL (SELECT value->3 AS event) AS e
    OFFSET 0
) AS r LEFT JOIN ROWS FROM (
    jsonb_array_elements_text(r.event->'containers'),
    jsonb_array_elements_text(r.event->'nodes'),
    jsonb_array_elements(CASE WHEN r.event->'containers' IS NOT NULL THEN r.event->'devices' END)
) WITH ORDINALITY AS m(container, node, devices, number) ON true
"""


_IS_ALLOCATION = "type IN ('container.allocated', 'container.adopted')"
_IS_REQUEST = "type IN ('container.requested', 'container.adopted')"
_IS_END = "type IN ('container.released', 'container.preempted', 'container.lost')"
_ATTEMPTS = f"""
CREATE VIEW attempts AS
SELECT container, application,
       max(CASE WHEN {_IS_ALLOCATION} THEN node END) AS node,
       max(CASE WHEN {_IS_REQUEST} THEN at END) AS requested_at,
       max(CASE WHEN {_IS_ALLOCATION} THEN at END) AS allocated_at,
       max(CASE WHEN {_IS_END} THEN at END) AS ended_at,
       max(CASE WHEN {_IS_END} THEN substr(type, 11) END) AS final_state,
       max(CASE WHEN {_IS_REQUEST} THEN CAST(details AS TEXT) END) AS request,
       max(CASE WHEN {_IS_END} THEN CAST(details AS TEXT) END) AS ending
FROM events WHERE {_IS_ALLOCATION} OR {_IS_REQUEST} OR {_IS_END}
GROUP BY container, application
"""
