"""Examples as text, with their labelled parts marked."""

from collections.abc import Callable, Sequence
from itertools import groupby

from shardplan.data.examples import IGNORED, Example

Decode = Callable[[Sequence[int]], str]

LEGEND = "Labelled tokens are between « and »."


def marked(example: Example, decode: Decode | None) -> str:
    """Without a tokenizer, it shows the ids."""
    is_learnt = [at > 0 and label != IGNORED and example.score is None for at, label in enumerate(example.labels)]
    pieces = []
    start = 0
    for is_labelled, run in groupby(is_learnt):
        end = start + len(list(run))
        if decode is None:
            text = " ".join(map(str, example.input_ids[start:end]))
        else:
            # After the token before it, since a decoder may drop the space at the start of a text.
            lead = decode(example.input_ids[max(start - 1, 0) : start])
            text = decode(example.input_ids[max(start - 1, 0) : end])
            text = text[len(lead) :] if text.startswith(lead) else decode(example.input_ids[start:end])
        pieces.append(f"«{text}»" if is_labelled else text)
        start = end
    score = "" if example.score is None else f" «{example.score:g}»"
    return ("" if decode else " ").join(pieces) + score


def shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[-most // 2 :]}"
