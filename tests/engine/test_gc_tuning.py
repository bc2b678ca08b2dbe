"""The objects that a large command creates skip the young generations of the garbage collector."""

import subprocess
import sys

# It runs in a subprocess, because it unfreezes every object of its process.
SCRIPT = """
import gc, weakref
from clew.service.common.gc_tuning import GcProfile, allocate_long_lived, configure_gc

class Cycle:
    def __init__(self):
        self.reference = self

configure_gc(GcProfile.SERVICE)
with allocate_long_lived():
    cycle = weakref.ref(Cycle())
    retained = [[] for _ in range(50_000)]
gc.collect(1)
print(gc.isenabled(), cycle() is not None)
gc.collect()
print(cycle() is None)
"""


def test_long_lived_cycle_is_freed_only_by_a_full_collection():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)

    assert output.split() == ["True", "True", "True"]
