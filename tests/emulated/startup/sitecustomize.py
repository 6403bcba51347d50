"""With this folder on PYTHONPATH, every Python process has the emulated GPU, and so has every rank that it starts."""

import os
import sys
import traceback

try:
    from tests.emulated import gpu

    gpu.install()
except Exception:  # Python would print one line, and go on without a GPU
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)
