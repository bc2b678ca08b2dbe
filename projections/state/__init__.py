"""The live state: the in-memory projection of the log. Only the reducers change it.

`cluster.Cluster` is the root. It holds the `nodes`, the partitions with their `queues`, and the
`workloads`: applications, requests and containers. `accounting` maintains the resource totals of
all these, and `fair_share_usage` the decayed usage of each user.
"""
