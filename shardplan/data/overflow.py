"""What becomes of an example that is longer than `max_length`."""

from collections.abc import Iterator

from shardplan.data.examples import IGNORED, Example


def split(example: Example, max_length: int, bos_id: int | None) -> Iterator[Example]:
    """Pieces that between them predict each labelled token once.

    An example's first token is never predicted. So a later piece starts with BOS if the example does, and otherwise
    with the last token of the piece before it.
    """
    ids, labels = example.input_ids, example.labels
    yield Example(ids[:max_length], labels[:max_length])
    for start in range(max_length, len(ids), max_length - 1):
        end = start + max_length - 1
        lead = ids[0] if ids[0] == bos_id else ids[start - 1]
        yield Example([lead, *ids[start:end]], [IGNORED, *labels[start:end]])


def truncate(example: Example, max_length: int) -> Example:
    return Example(example.input_ids[:max_length], example.labels[:max_length], example.score)
