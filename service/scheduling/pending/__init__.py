"""Pending work: its order, and the quotas that hold it back.

`pending_index` keeps new requests in a `backlog`, and groups those that wait into the units of
`scheduling_unit`, so that one check covers many. `scheduling_queue` finds the first feasible
`queue_entry`, by the sort keys of `ordering_policy` and `aging`, in a tree of `queue_node` heaps
whose leaves hold a `share_entity` for each user or application. `quota_index` tracks headroom,
`reservation_index` the reservations, and `running` the containers that hold resources.
`partition_index` holds them all for one partition.
"""
