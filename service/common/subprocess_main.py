"""`python -m clew.service.common.subprocess_main MODULE` runs MODULE in a new process group.

Only the service must receive Ctrl-C, since it stops its subprocesses in order, so the group changes
before MODULE's slow imports. The parent cannot change it: uvloop lacks `process_group`,
`preexec_fn` can deadlock with threads, and Linux gives a new session an equal CPU share regardless
of its nice value.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    os.setpgrp()
    module = sys.argv.pop()
    # runpy warns if the module has been imported already.
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
