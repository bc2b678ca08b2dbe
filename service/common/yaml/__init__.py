"""Type-directed YAML loading, with line numbers in errors.

`loader` is the entry point. `nodes` parses text into a tree, and `typed_conversion` interprets each
scalar according to the type of its field.
"""
