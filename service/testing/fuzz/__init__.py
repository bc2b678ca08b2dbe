"""Seeded random scenarios, and test case reduction for those that fail.

`generator` selects `plain_generator` or `agent_generator` by seed, and both take queue files from
`queues`. `campaign` runs a range of seeds, and `shrinking` minimizes a failing scenario. Any change
to the order of random draws changes the scenario of every seed.
"""
