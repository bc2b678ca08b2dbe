"""Node selection: filtering, scoring, and the indexes that find the best feasible node.

`node_index` holds a `SchedulerNode` for each node, and a `CandidateSet` for each distinct set of
nodes that constraints in use match. A candidate set has the nodes that pass `filters`, sorted by
`scoring`. A `node_filter`, such as `host_ports`, depends on a node's other containers.
`scheduler_node` decides what may backfill on a reserved node, and `devices` and `gpu_binpacking`
choose GPUs.

`node_snapshot` tries containers on a copy of one node, and `trial_allocation` on the scheduler
nodes. `gang_placer` places gangs, which wait in a `total_wait_queue` or in `keyed_wait_queues`.
"""
