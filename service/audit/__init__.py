"""Read-only queries over the event log and its history projection.

`query_registry` maps each route to a handler in `explain` or `reports`. The HTTP API and the
`offline` client both dispatch through it, and `export` pages through its list queries.
`query_context` resolves positions and time ranges, `state_cache` rebuilds the cluster state at a
position, and `attempt_fold` folds container events into one record per attempt.
"""
