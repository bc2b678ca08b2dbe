"""Converts the configuration of YARN's capacity scheduler to a queue file.

`importer` is the entry point. `settings` reads the flat key-value pairs and `queues` builds the
tree that they declare. `partition` writes each partition from `capacities` and `policy`, `mappings`
writes the placement rules, and `unsupported` explains each key that was not used.
"""
