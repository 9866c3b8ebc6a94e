"""llama.cpp, through its low-level API."""

import os

# Read when the library loads. By default, a compute thread spins for milliseconds at each of a
# step's hundreds of barriers, which is ruinous once another model or program wants its core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "100000")
