"""Maintenance operations on the log.

`verify` checks the log and its history, and `archive` compresses old commits. `backup` copies a
log; `restore` and `salvage` use it to copy a backup and the valid prefix of a corrupt log.
"""
