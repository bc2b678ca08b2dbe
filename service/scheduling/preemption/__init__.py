"""Preemption: who may preempt, which victims are selected, and their grace period.

Each reason to preempt is a `policy.PreemptionPolicy`: guarantees and pinned requests in
`unit_policies`, master deadlocks in `deadlock`, and lowered maxima in `quota_preemption`. All use
`victim_selection`, which selects victims in the order of `victims` as `candidate_index` lists them,
on the projected state of `cycle_state`.

`preemptor` runs a cycle for the `underserved_queues` that have a request past its delay
(`delay_tracker`), and `eligibility` finds the queues that each unit may preempt in.
`eviction_tracker` emits the evictions and follows them to their end.
"""
