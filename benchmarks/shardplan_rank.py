"""One rank of `shardplan`, which also prints how long its test of the devices took."""

import time
from unittest.mock import patch

from shardplan.cli import main
from shardplan.runtime.parallel.control import say
from shardplan.training import loop
from shardplan.training.device_checks import check_devices


def _timed_check(*arguments, **options):
    started = time.perf_counter()
    plan = check_devices(*arguments, **options)
    say(f"the device preflight took {time.perf_counter() - started:.1f} s")
    return plan


if __name__ == "__main__":
    with patch.object(loop, "check_devices", _timed_check):
        main()
