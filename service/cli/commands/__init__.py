"""Command implementations. `app.COMMANDS` maps each command to its function.

A function's parameter names are its option names, and its docstring is its help text.
"""
