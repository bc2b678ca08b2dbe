"""Alembic migrations for the tables of the log and of history.

`schema` reads and upgrades a database's revision, through `env` and the scripts in `versions`.
`format_2_views` has the SQL views of revision 0002.
"""
