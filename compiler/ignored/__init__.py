"""Settings in the spec that the plan goes without: a warning if something is lost, and a note if nothing is."""

from shardplan.compiler.ignored.adapters import ignored_adapter_options
from shardplan.compiler.ignored.optimizer import ignored_optimizer_settings
from shardplan.compiler.ignored.sharding import ignored_sharding
from shardplan.compiler.ignored.training import ignored_training
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.diagnostic import Diagnostics


def ignored_settings(choice: Choice) -> Diagnostics:
    return (
        *ignored_sharding(choice),
        *ignored_training(choice),
        *ignored_optimizer_settings(choice.job),
        *ignored_adapter_options(choice.job),
    )
