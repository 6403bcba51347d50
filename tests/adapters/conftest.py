from tests.training.conftest import one_process

__all__ = ["one_process"]
