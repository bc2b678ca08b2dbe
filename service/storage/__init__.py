"""Storage of the event log and its history, for the engine and for queries.

The engine uses the `Storage` of `protocol`, implemented by `sql_storage` and `memory_storage`.
`sql_storage` builds on `location`, `locks`, `schema_version`, `corruption`, `rewind`,
`leader_election` and `history_lookup`.

Queries use `query_store`, whose base class in `history_access` waits until history is projected.
`history_manager` runs the projector, in a service through `projector_process`. Long queries run in
`query_worker_pool`. Both kinds of subprocess use `subprocess_channel`.
"""
