"""Carries out a plan on a module. Start at `apply.py`."""

import logging

# peft imports bitsandbytes if it is installed, which then reports an inference kernel that nothing here uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
