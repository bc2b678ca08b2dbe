"""Server-sent events for many subscribers, at a bounded cost to scheduling.

Each `subscriber` has a cursor and filters, and reads from the shared `source`. The source serves
from the `event_cache`, the log or history, and its `throttle`s limit the share of the event loop
that this takes.
"""
