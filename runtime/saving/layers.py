"""Takes a whole model from the ranks to the first rank's writer, a file's worth of layers at a time."""

import itertools
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from shardplan.files.durable import writing
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.compat.transformers import to_disk_layout
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.saving.merging import Merger
from shardplan.runtime.saving.trained import Trained
from shardplan.runtime.saving.weight_writer import WeightWriter, fills_a_file
from shardplan.runtime.tensors import persistent_buffers
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.adapters import scoring_head_in

Layer = list[str]


def _layer_of(name: str) -> str:
    """The name up to its first number. Weights that share a tensor on disk share a layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _layers_by_file(sizes: Mapping[str, int]) -> Iterator[list[Layer]]:
    """`sizes` has each tensor's bytes."""
    layers: list[Layer] = []
    size = 0
    for _, names in itertools.groupby(sorted(sizes, key=_layer_of), key=_layer_of):
        layers.append(list(names))
        size += sum(sizes[name] for name in layers[-1])
        if fills_a_file(size):
            yield layers
            layers, size = [], 0
    if layers:
        yield layers


def write_layers(
    trained: Trained, adapter_weights: Tensors, writer: WeightWriter, target: Path, with_head: bool
) -> None:
    """A collective. Writes the merged model's tensors as they are stored. Errors name `target`."""
    merger = Merger(trained, adapter_weights)
    buffers = persistent_buffers(trained.module)
    sizes = {name: buffer.nbytes for name, buffer in buffers.items()}
    sizes |= {name: merger.blank(name).nbytes for name in merger.parameters}
    if not with_head and (scoring := scoring_head_in(trained.plan.adapters)):
        sizes = {name: size for name, size in sizes.items() if parent_of(name) != scoring.head}

    def write(layers: list[Layer], weights: Tensors) -> None:
        with writing(target):
            for names in layers:
                # Popped, because the writer keeps a copy.
                layer = {name: buffers[name].detach().cpu() if name in buffers else weights.pop(name) for name in names}
                writer.add(to_disk_layout(trained.module, layer))

    for layers in _layers_by_file(sizes):
        weights = merger.merged([name for names in layers for name in names if name not in buffers])
        on_first_rank(partial(write, layers, weights))  # the others wait for the disk with no timeout
