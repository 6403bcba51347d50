import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests import ranks

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],  # machines vary in speed
)
settings.load_profile("seeded")


def pytest_configure(config):
    ranks.collect_garbage_seldom()
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it, so that a model is inspected once
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["SHARDPLAN_CACHE"] = cache.name
    config.addinivalue_line("markers", "ranks(count): run the test on this many ranks, in one launch with its peers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, tests that share a launch or a module's fixtures go to one worker."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group("ranks" if ranks.count_of(item) else item.module.__name__))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if ranks.count_of(pyfuncitem) is None:
        return None
    if failure := ranks.failure_of(pyfuncitem):
        pytest.fail(failure, pytrace=False)
    return True
