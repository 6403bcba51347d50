"""Runs a property on examples that are drawn independently of each other."""

from hypothesis import given, seed, settings

# Past this many examples, Hypothesis follows each new one with about five near copies. A job has so many parts
# that one long run would then miss whole schemes and axes.
_RUN_LENGTH = 10


def for_all(examples, **strategies):
    """Like `given`, in many short seeded runs. Tests with the same arguments get the same examples."""

    def decorate(test):
        def run_all():
            for number in range(examples // _RUN_LENGTH):
                run = settings(max_examples=_RUN_LENGTH)(given(**strategies)(test))
                seed(number)(run)()

        return run_all

    return decorate
