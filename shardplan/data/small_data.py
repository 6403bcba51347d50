"""What `check` can tell about training data so small that it has read all of it. It needs numpy and pyarrow."""

from collections.abc import Sequence

from shardplan.data.chunks import Chunk
from shardplan.data.duplicates import Deduplicator, require_examples_for_weights
from shardplan.data.holding_out import held_out_masks
from shardplan.data.token_files import as_batch, numbers_in
from shardplan.schemas.plan import Plan


def require_enough_examples(plan: Plan, sources: Sequence[Chunk]) -> None:
    """Raises what a run would raise once it has all the training sources."""
    assert plan.data is not None
    batches = [as_batch(each.examples, each.boundaries) for each in sources]
    if plan.data.deduplicate:
        deduplicator = Deduplicator(plan.objective)
        batches = [deduplicator.new_in(each)[0] for each in batches]
        require_examples_for_weights(plan.data, list(map(len, batches)))
    if plan.data.held_out:
        held_out_masks(plan.data.held_out, [numbers_in(each["boundary"]) for each in batches])
