"""The SQL views of storage format 2, for SQLite 3.26 or later and for PostgreSQL.

`unarchived_events` decodes the `commits` table. `events` is the same, but fails once any commit
is archived, because SQL cannot decompress a segment and the result would be incomplete.
"""

# Omitted from `details`: fields that have a column, then secrets and internal fields. A message may
# quote a command or its output.
_OMITTED_FIELDS = (
    *("type", "application", "container", "containers", "node", "nodes", "runtimes", "delays"),
    *("hash", "fingerprint", "first_generated", "launch", "config", "message"),
    *("outage_start", "boot_id", "uptime", "is_outage_measured", "is_expiry_absolute"),
)
# Instants in `details`. A clock step corrects them as it corrects the event's own time.
_DEADLINE_FIELDS = ("deadline", "refused_until")
# Lets a query skip the commits without a clock step, instead of parsing them twice.
_CLOCK_STEP_TAG = '"type":"clock.stepped"'
_ARCHIVED_ERROR = (
    "archived commits cannot be read in SQL: use `clew events --json` for all events, or the"
    " views unarchived_events and unarchived_attempts for those after position "
)
_ARCHIVE_END = "(SELECT max(last) FROM segments)"


def build_statements(dialect: str) -> list[str]:
    """Return the statements that replace the views of format 1."""
    if dialect == "sqlite":
        # SQLite can raise an error only in a trigger, but it quotes an invalid JSON path.
        row_limit = f"coalesce(json_extract('-1', '{_ARCHIVED_ERROR}' || {_ARCHIVE_END}), -1)"
        statements = ["DROP VIEW attempts", "DROP VIEW events", _build_sqlite_events()]
        replace_view = "CREATE VIEW"
    else:
        row_limit = f"reject_archived_log({_ARCHIVE_END})"
        statements = [_POSTGRES_REJECT_FUNCTION, _build_postgres_events()]
        # Replacing keeps the grants on a view, and the operator's views that depend on it.
        replace_view = "CREATE OR REPLACE VIEW"
    return [
        *statements,
        # LIMIT is evaluated before any row, so no filter and no empty table can skip the check.
        f"{replace_view} events AS SELECT * FROM unarchived_events LIMIT {row_limit}",
        f"{replace_view} attempts AS {_build_attempts_query('events')}",
        f"CREATE VIEW unarchived_attempts AS {_build_attempts_query('unarchived_events')}",
    ]


def _format_sqlite_time(microseconds: str) -> str:
    return (
        f"strftime('%Y-%m-%dT%H:%M:%S', ({microseconds}) / 1000000, 'unixepoch')"
        f" || printf('.%06dZ', ({microseconds}) % 1000000)"
    )


def _build_sqlite_events() -> str:
    omitted = ", ".join(f"'$.{name}'" for name in _OMITTED_FIELDS)
    corrections = dict.fromkeys(_DEADLINE_FIELDS, "correction") | {
        "expires": "correction * (json_extract(event, '$.is_expiry_absolute') IS NOT 1)"
    }
    instants = ", ".join(
        f"'$.{name}', " + _format_sqlite_time(f"json_extract(event, '$.{name}') + {correction}")
        for name, correction in corrections.items()
    )
    # The lists of a batch event are zipped by grouping, since indexing would take quadratic time.
    # Each OFFSET keeps SQLite from recomputing a record's columns for every container.
    return f"""
CREATE VIEW unarchived_events AS
SELECT r.position + m.key AS position, r.at, r.type, r.cause_kind, r.cause_name, r.application,
       coalesce(json_extract(m.value, '$[0]'), r.container) AS container,
       coalesce(json_extract(m.value, '$[1]'), r.node) AS node,
       nullif(json_extract(m.value, '$[2]'), '[]') AS devices, r.details,
       json_extract(m.value, '$[3]') / 1000000.0 AS runtime,
       {_format_sqlite_time("r.microseconds - json_extract(m.value, '$[4]')")} AS ended_at
FROM (
    SELECT position, at + correction AS microseconds,
           {_format_sqlite_time("at + correction")} AS at, cause_kind, cause_name, event,
           json_extract(event, '$.type') AS type,
           json_extract(event, '$.application') AS application,
           json_extract(event, '$.container') AS container,
           json_extract(event, '$.node') AS node,
           json_replace(
               json_remove(
                   event, {omitted},
                   CASE WHEN json_type(event, '$.containers') IS NULL
                        THEN '$.nodes' ELSE '$.devices' END
               ),
               {instants}
           ) AS details
    FROM (
        SELECT json_extract(record.value, '$[0]') AS position,
               json_extract(record.value, '$[1]') AS at,
               json_extract(record.value, '$[2][0]') AS cause_kind,
               json_extract(record.value, '$[2][1]') AS cause_name,
               json_extract(record.value, '$[3]') AS event,
               (
                   SELECT coalesce(sum(json_extract(step.value, '$[3].offset')), 0)
                   FROM json_each(clock.steps) AS step
                   WHERE json_extract(record.value, '$[0]')
                       BETWEEN coalesce(json_extract(step.value, '$[3].since'), 0)
                       AND json_extract(step.value, '$[0]') - 1
               ) AS correction
        FROM (
            SELECT json_group_array(json(value)) AS steps
            FROM commits, json_each(CAST(commits.body AS TEXT))
            WHERE instr(CAST(commits.body AS TEXT), '{_CLOCK_STEP_TAG}')
              AND json_extract(value, '$[3].type') = 'clock.stepped'
        ) AS clock CROSS JOIN commits, json_each(CAST(commits.body AS TEXT)) AS record
        LIMIT -1 OFFSET 0
    ) LIMIT -1 OFFSET 0
) AS r, json_each(CASE WHEN json_type(r.event, '$.containers') IS NULL THEN '[[]]' ELSE (
    SELECT json_group_array(json_array(container, node, json(devices), runtime, delay)) FROM (
        SELECT max(container) AS container, max(node) AS node, max(devices) AS devices,
               max(runtime) AS runtime, max(delay) AS delay
        FROM (
            SELECT key, value AS container, NULL AS node, NULL AS devices, NULL AS runtime,
                   NULL AS delay
            FROM json_each(r.event, '$.containers')
            UNION ALL SELECT key, NULL, value, NULL, NULL, NULL FROM json_each(r.event, '$.nodes')
            UNION ALL SELECT key, NULL, NULL, value, NULL, NULL FROM json_each(r.event, '$.devices')
            UNION ALL
            SELECT key, NULL, NULL, NULL, value, NULL FROM json_each(r.event, '$.runtimes')
            UNION ALL SELECT key, NULL, NULL, NULL, NULL, value FROM json_each(r.event, '$.delays')
        ) GROUP BY key ORDER BY key
    )
) END) AS m
"""


_POSTGRES_REJECT_FUNCTION = f"""
CREATE FUNCTION reject_archived_log(archive_end bigint) RETURNS bigint LANGUAGE plpgsql STRICT
AS $$ BEGIN RAISE EXCEPTION USING MESSAGE = '{_ARCHIVED_ERROR}' || archive_end; END $$
"""


def _format_postgres_time(microseconds: str) -> str:
    return (
        f"to_char(timestamp 'epoch' + ({microseconds}) * interval '1 microsecond',"
        """ 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"""
    )


def _build_postgres_events() -> str:
    omitted = ",".join(_OMITTED_FIELDS)
    corrections = dict.fromkeys(_DEADLINE_FIELDS, "correction") | {
        "expires": "CASE WHEN event->>'is_expiry_absolute' = 'true' THEN 0 ELSE correction END"
    }
    instants = ", ".join(
        f"'{name}', " + _format_postgres_time(f"(event->>'{name}')::bigint + {correction}")
        for name, correction in corrections.items()
    )
    # jsonb rejects NUL, so its escape becomes that of the replacement character.
    records = (
        "jsonb_array_elements("
        r"replace(convert_from(body, 'UTF8'), '\u0000', '\ufffd')::jsonb) AS records(value)"
    )
    return f"""
CREATE VIEW unarchived_events AS
WITH steps AS MATERIALIZED (
    SELECT (value->>0)::bigint AS until, coalesce((value->3->>'since')::bigint, 0) AS since,
           (value->3->>'offset')::bigint AS step
    FROM commits, {records}
    WHERE position('{_CLOCK_STEP_TAG}'::bytea IN body) > 0 AND value->3->>'type' = 'clock.stepped'
)
SELECT r.position + coalesce(m.number, 1) - 1 AS position, r.at, r.type, r.cause_kind,
       r.cause_name, r.application, coalesce(m.container, r.container) AS container,
       coalesce(m.node, r.node) AS node, nullif(m.devices, '[]') AS devices, r.details,
       m.runtime::double precision / 1000000 AS runtime,
       {_format_postgres_time("r.microseconds - m.delay::bigint")} AS ended_at
FROM (
    SELECT (value->>0)::bigint AS position, (value->>1)::bigint + correction AS microseconds,
           {_format_postgres_time("(value->>1)::bigint + correction")} AS at,
           value->2->>0 AS cause_kind, value->2->>1 AS cause_name, event,
           event->>'type' AS type, event->>'application' AS application,
           event->>'container' AS container, event->>'node' AS node,
           (event - '{{{omitted}}}'::text[]
                - CASE WHEN event->'containers' IS NULL THEN 'nodes' ELSE 'devices' END)
               || jsonb_strip_nulls(jsonb_build_object({instants})) AS details
    FROM commits, {records}, LATERAL (
        SELECT value->3 AS event, coalesce(sum(step), 0)::bigint AS correction
        FROM steps WHERE (value->>0)::bigint BETWEEN since AND until - 1
    ) AS e
    OFFSET 0
) AS r LEFT JOIN ROWS FROM (
    jsonb_array_elements_text(r.event->'containers'),
    jsonb_array_elements_text(r.event->'nodes'),
    jsonb_array_elements(CASE WHEN r.event->'containers' IS NOT NULL THEN r.event->'devices' END),
    jsonb_array_elements_text(r.event->'runtimes'),
    jsonb_array_elements_text(r.event->'delays')
) WITH ORDINALITY AS m(container, node, devices, runtime, delay, number) ON true
"""


def _select_latest(condition: str, value: str) -> str:
    """Return an aggregate: the text `value` of the latest event that meets `condition`."""
    # A prefix of 16 digits makes the values sort by position. An empty value stands for NULL.
    prefixed = f"CAST(position + {10**15} AS TEXT) || {value}"
    return f"nullif(substr(max(CASE WHEN {condition} THEN {prefixed} END), 17), '')"


def _build_attempts_query(events_view: str) -> str:
    details = "CAST(details AS TEXT)"
    is_request = "type IN ('container.requested', 'container.adopted')"
    is_placement = "type IN ('container.allocated', 'container.adopted', 'container.deallocated')"
    is_end = "type IN ('container.released', 'container.preempted', 'container.lost')"
    is_correction = "type = 'container.corrected'"
    # A correction with a reason turns `lost` into `released`. Without one it changes only times.
    is_outcome = f"""{is_end} OR {is_correction} AND {details} LIKE '%"reason"%'"""
    node, allocated_at = (
        _select_latest(
            is_placement, f"CASE WHEN type = 'container.deallocated' THEN '' ELSE {column} END"
        )
        for column in ("node", "at")
    )
    ended_at = _select_latest(f"{is_end} OR ended_at IS NOT NULL", "coalesce(ended_at, at)")
    final_state = f"CASE WHEN {is_correction} THEN 'released' ELSE substr(type, 11) END"
    return f"""
SELECT container, application, {node} AS node,
       max(CASE WHEN {is_request} THEN at END) AS requested_at,
       {allocated_at} AS allocated_at, {ended_at} AS ended_at,
       {_select_latest(is_outcome, final_state)} AS final_state,
       max(CASE WHEN {is_request} THEN {details} END) AS request,
       {_select_latest(is_outcome, details)} AS ending,
       coalesce(max(CASE WHEN {is_correction} THEN runtime END), max(runtime)) AS runtime
FROM {events_view} WHERE {is_request} OR {is_placement} OR {is_end} OR {is_correction}
GROUP BY container, application
"""
