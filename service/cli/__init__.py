"""The `clew` command line.

`main` is the entry point and maps errors to exit statuses. `app` imports one function of `commands`
on demand; `parameters` turns its annotations into Click parameters, and `dependency_injection`
supplies its client and its `Output`. `options` declares and parses the shared options.
`strict_options`, `names`, `field_errors` and `foreign_spellings` validate input and improve error
messages. `output`, `tables`, `columns` and `formatting` print results.

`clew run` builds its request with `run_options` and `submitter_context`, follows it with `attach`,
`output_copier` and `log_printer`, and takes its exit status from `run_outcome`.
"""
