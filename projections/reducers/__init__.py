"""The reducers: functions that apply one event to the `Cluster` state, in place.

`dispatch.apply_record` looks up the reducer for an event's type in `dispatch.REDUCERS`. `dispatch`
also has the reducers of service, token and application events. The others are in `containers`,
`nodes`, `queues`, `clock` (steps of the wall clock) and `corrections` (late reports about lost
containers).

A reducer is deterministic, does no I/O and validates nothing: the event has already happened.
"""
