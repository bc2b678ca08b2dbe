"""The event store: event types, their encoding, and the append-only log. It contains no policy.

- `event_types` defines the events, which embed values from `specs`, `queue_config` and `units`.
- `records` wraps each event in a `Record` and encodes a group of records as a hash-chained
  `Commit`.
- `log` defines the `Log` protocol. `sql_log` implements it on SQLite and PostgreSQL, and
  `memory_log` for simulations. A commit becomes durable (fsync) in `SqlLog.append`.
- `database`, `postgres_connection`, `postgres_url` and `tables` hold the connections, their
  durability settings and the schema.
- `segments` compresses archived commits, and `high_watermark` detects a truncated log.
- `log_reader` reads a range of positions, `clock_steps` corrects timestamps, and `public_events`
  converts records to the JSON that the API serves.

`clew.projections` applies these events to build state.
"""
