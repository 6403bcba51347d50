"""What a section's attention costs one rank, for each token of a row."""

from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.memory.sections import Section
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention, Linear, Module, Role
from shardplan.schemas.plan.context import HeadSplit

# The others take a window as a mask, and then compute every pair of tokens.
_SKIP_OUTSIDE_WINDOW = ("varlen", "flex", "strips")
# A recurrent layer's convolution and scan together exchange about twice the width of its input projections.
_MIXER_WIDTHS, _MIXER_CALLS = 2, 7


class Mixing(NamedTuple):
    """A rank's part in mixing positions. Widths are elements for each token of the whole row."""

    attention_width: int
    """Of the heads that it attends with, spare ones included."""
    exchanges: int = 0
    """The all-to-alls of context parallelism, in one pass."""
    exchanged_width: int = 0


def _modules_of(graph: ModelGraph, section: Section) -> list[Module]:
    """Those of the first block of the section's kind."""
    if not isinstance(section.kind, int):
        return []
    block = graph.blocks[graph.activations.kinds.index(section.kind) if graph.activations else 0]
    return [module for module in graph.modules if module.name.startswith(f"{block}.")]


def mixing_of(job: Job, section: Section, context: int) -> Mixing:
    work = section.work
    if context == 1:
        return Mixing(work.attention_width)
    modules = _modules_of(job.placing.graph, section)
    projected = sum(each.outputs for each in modules if isinstance(each, Linear) and each.role == Role.MIXER)
    exchanges, exchanged = (_MIXER_CALLS if projected else 0), _MIXER_WIDTHS * projected // context
    head_dim = next((each.head_dim for each in modules if isinstance(each, Attention)), 0)
    if not head_dim:
        return Mixing(work.attention_width // context, exchanges, exchanged)
    split = HeadSplit(max(work.attention_width // head_dim, 1), max(work.key_width // head_dim, 1), context)
    # Queries, keys and values go to the ranks that attend with their heads, and the output comes back.
    exchanged += 2 * (split.local_heads + split.local_key_heads) * head_dim
    return Mixing(split.local_heads * head_dim, exchanges + 4, exchanged)


def keys_per_query(job: Job, section: Section, length: int) -> float:
    """With how many tokens of its example the kernel pairs a token, on average."""
    activations, kernel = job.placing.graph.activations, job.forward.attention
    if kernel == "eager":
        return length
    window = activations.windows[section.kind] if activations and isinstance(section.kind, int) else None
    if window is None or length <= window:
        return length / 2
    # The first tokens have less than a window before them.
    return window - window**2 / (2 * length) if kernel in _SKIP_OUTSIDE_WINDOW else length
