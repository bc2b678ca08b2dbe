"""Cluster-wide reports for a point in time or a time range.

`usage` and `timeline` aggregate history's usage intervals with `array_ops`. `starvation` replays a
range of the log through `starvation_accumulator`. `point_in_time` reads a rebuilt state, and
`finished`, `gpu_allocations` and `config_history` search history's indexes.
"""
