"""Holds the tensors in the weight files against a plan's parameters."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

from shardplan.files.weight_headers import Shape, WeightHeaders, bad_weights, wrong_shape
from shardplan.schemas.graph import StoredNames
from shardplan.schemas.names import generalize
from shardplan.schemas.origins import Extended, Stored
from shardplan.schemas.plan.layout import Layout


def _stored_parameters(layout: Layout) -> Iterator[tuple[tuple[str, ...], Shape]]:
    """The names that each base weight may be stored under, and its shape there."""
    aliases = {first: [name.replace(".base_layer.", ".") for name in others] for first, *others in layout.ties}
    for each in layout.parameters:
        shape = each.unpacked or each.shape
        if isinstance(each.origin, Extended):
            shape = (each.origin.stored_rows, *shape[1:])
        if isinstance(each.origin, Stored | Extended):
            yield (each.origin.base_name, *aliases.get(each.name, ())), shape


def _matrix_elements_by_layer(shapes: Mapping[str, Shape]) -> Counter[str]:
    elements: Counter[str] = Counter()
    for name, shape in shapes.items():
        if len(shape) > 1 and (layer := re.match(r".*?\.\d+(?=\.)", name)):
            elements[layer[0]] += math.prod(shape)
    return elements


def _lacking(names: list[str]) -> Exception:
    return bad_weights(f"the weight files lack {len(names)} of the model's tensors, first {names[0]}")


def _require_same_amount(wanted: Mapping[str, Shape], convertible: Mapping[str, Shape]) -> None:
    """For weights that are stored in another form, such as an expert at a time, only their sizes can be compared."""
    found_by_layer = _matrix_elements_by_layer(convertible)
    for layer, elements in _matrix_elements_by_layer(wanted).items():
        if found_by_layer.get(layer, elements) != elements:
            first = next(name for name in wanted if name.startswith(f"{layer}."))
            amounts = f"{found_by_layer[layer]:,} values in the weight files and {elements:,} in the model"
            raise bad_weights(f"{first} and the matrices beside it have {amounts}")
    found, needed = (sum(map(math.prod, shapes.values())) for shapes in (convertible, wanted))
    if found < needed and not convertible:
        raise _lacking(list(wanted))
    if found < needed:
        raise bad_weights(
            f"the weight files hold {needed - found:,} values too few for {next(iter(wanted))} and others"
        )


def require_shapes(layout: Layout, stored_names: StoredNames, headers: WeightHeaders) -> None:
    prefix, keys = f"{stored_names.prefix}.", headers.keys()

    @cache
    def matches(key: str) -> bool:
        # A part of a composite model matches its patterns against the rest of the name.
        parts = key.split(".")
        endings = [".".join(parts[start:]) for start in range(len(parts))]
        return any(pattern.search(each) for pattern in stored_names.converted for each in endings)

    def is_converted(key: str) -> bool:
        # Experts differ only in their last number, and a model may have a hundred thousand of them.
        return matches(re.sub(r"(\.\d+\..*\.)\d+\.", r"\g<1>0.", key))

    used: set[str] = set()
    found_kinds: set[str] = set()
    not_found: dict[str, Shape] = {}
    for names, shape in _stored_parameters(layout):
        candidates = {each for name in names for each in (name, prefix + name, name.removeprefix(prefix))} & keys
        plain = sorted(key for key in candidates if headers.shape(key) == shape or not is_converted(key))
        for key in plain:
            # In 4 bits, a layer that the model holds as (inputs, outputs) is stored the other way round.
            found = headers.shape(key)
            if found != shape and not (headers.four_bit_state(key) and found[::-1] == shape):
                raise wrong_shape(names[0], found, shape)
            headers.require_weight(key)
        used.update(plain)
        if plain:
            found_kinds.add(generalize(names[0]))
        else:
            not_found[names[0]] = shape
    if lacking := [name for name in not_found if generalize(name) in found_kinds]:
        raise _lacking(lacking)
    if not_found:
        convertible = (key for key in keys - used if is_converted(key) and headers.is_weight(key))
        _require_same_amount(not_found, {key: headers.shape(key) for key in convertible})
