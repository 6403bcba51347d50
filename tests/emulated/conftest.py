import os

# Only scripts/test-emulated sets it. The emulator cannot be removed, so it must not share a launch with other tests.
if "EMULATED_GPU" not in os.environ:
    collect_ignore_glob = ["*"]
