"""The arithmetic that training a model needs on any layout, which model-FLOPs utilisation (MFU) is measured by.

It is the usual count: matmuls only, nothing recomputed, and attention over all pairs of tokens, whatever the mask.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.sections import Work
from shardplan.compiler.network import Weight, called_blocks, is_called
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.modules import Attention, Experts
from shardplan.schemas.names import enclosing
from shardplan.schemas.objectives import WithScores


class ModelFlops(NamedTuple):
    token: float
    attention: float
    """For each pair of tokens in an example."""


@dataclass
class _Size:
    """What one token meets in a block or in the head, unsharded."""

    multiplies: float = 0
    trained_multiplies: float = 0
    attention_width: int = 0


def _multiplies(weight: Weight, experts: Experts | None) -> float:
    shape = weight.unpacked or weight.shape
    if experts is None:
        return math.prod(shape) if len(shape) > 1 else 0
    return math.prod(shape) * experts.per_token / experts.count if len(shape) > 2 else 0


def _sizes(job: Job, parts: set[str]) -> dict[str | None, _Size]:
    """By the name of the enclosing part, or None for what is in no part."""
    graph = job.placing.graph
    experts = {module.name: module for module in graph.modules if isinstance(module, Experts)}
    embeddings = {module.name for module in graph.modules if module.kind == "embedding"}
    sizes: dict[str | None, _Size] = defaultdict(_Size)
    for weight in job.placing.network.weights:
        for name in weight.names:
            if enclosing(name, embeddings) is None:
                multiplies = _multiplies(weight, experts.get(enclosing(name, experts) or ""))
                size = sizes[enclosing(name, parts)]
                size.multiplies += multiplies
                size.trained_multiplies += multiplies if weight.trainable else 0
    for module in graph.modules:
        if isinstance(module, Attention) and is_called(module.name, graph):
            sizes[enclosing(module.name, parts)].attention_width += module.heads * module.head_dim
    return sizes


def model_flops(job: Job, footprint: Footprint) -> ModelFlops | None:
    """None unless it is a language model: in others, not every position meets each weight once."""
    graph = job.placing.graph
    if not isinstance(graph.family, LanguageModel):
        return None
    _, *block_sections, tail = footprint.sections
    sections = dict(zip(called_blocks(graph), block_sections, strict=True))
    if graph.head and not isinstance(job.objective, WithScores):
        sections[graph.head] = tail
    sizes = _sizes(job, set(sections))

    # A folded job has the weights of only the first of the blocks that do the same work.
    size_by_work: dict[Work, _Size] = {}
    token = attention = 0.0
    for name, section in sections.items():
        size = size_by_work.setdefault(section.work, sizes[name])
        backward = int(section.has_backward)
        # A multiply and an add: for the output, for the input's gradient and for a trained weight's gradient.
        token += 2 * (size.multiplies * (1 + backward) + size.trained_multiplies)
        # Two matmuls, for the scores and the values. Each takes two more in the backward pass.
        attention += 4 * size.attention_width * (1 + 2 * backward)
    return ModelFlops(token, attention)
