"""Usage: job.py LABEL SECONDS FILE. Prints progress for SECONDS, or until FILE is removed."""

import os
import sys
import time

label, seconds, sentinel_path = sys.argv[1:]
for step in range(1, int(seconds) + 1):
    if not os.path.exists(sentinel_path):
        break
    print(f"{label} {step} of {seconds}, in process {os.getpid()}", flush=True)
    time.sleep(1)
