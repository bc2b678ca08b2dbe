"""History: the read model for queries about the past. It can be rebuilt from the log.

`projector` tails the log and writes `tables`. It gets its rows from `indexer`, which builds
`event_blocks` (a copy of the events) and an `inverted_index` over them, and from `usage_intervals`,
which records resource usage in `interval_columns`. `reader`, `finished_search`, `pending_reasons`
and `snapshots` query the tables, and `verifier` compares them with a replay of the log.
"""
