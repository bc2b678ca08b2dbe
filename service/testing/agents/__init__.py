"""Simulated agents, which use the real protocol with the real service in virtual time.

`fleet` connects each `agent` to the service over an in-memory `connection`, on the virtual
`event_loop`. An agent's `supervisor` models the processes that `commands` parses.
"""
