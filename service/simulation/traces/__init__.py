"""Readers for public workload trace formats.

`reader` detects the format and calls `swf` or `alibaba`, which return the types in `workload`.
`source` and `table` parse lines and CSV rows, with line numbers for errors.
"""
