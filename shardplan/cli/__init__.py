"""The command line. It owns its process, so unlike the library it may change process-wide settings."""

import atexit
import gc
import logging
import os
import sys

_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000


def main() -> None:
    # Imports and plans make very many lasting objects, which the collector would walk often, and again at exit.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # pydantic would otherwise read the metadata of every installed package, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # peft imports bitsandbytes if it is installed, which then reports an inference kernel that nothing here uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # Likewise transformers imports torchao, which reports compiled kernels and deprecations that concern no job here.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from shardplan.cli.app import run_command

    run_command()
