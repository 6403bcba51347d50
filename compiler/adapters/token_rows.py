"""Token rows: under an adapter, the rows of new and untrained tokens in the embedding and the head are trained too."""

from dataclasses import replace
from typing import Literal, NamedTuple

from returns.result import Failure, Success

from shardplan.compiler.network import Network, Weight, is_called
from shardplan.compiler.results import Checked
from shardplan.schemas import codes
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.graph.tokenizer import TokenizerRecord
from shardplan.schemas.origins import BaseOrigin, Extended, RowsOf
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import (
    TOKEN_ROWS,
    ResolvedMlpHead,
    ResolvedTokenRows,
    TokenMatrix,
    tunes_whole_model,
)
from shardplan.schemas.spec import Spec

_Role = Literal["embedding", "head"]
_MOST_TOKENS_NAMED = 8


class _Matrix(NamedTuple):
    module: str
    weight: Weight
    origin: BaseOrigin | Extended


def _predicts_tokens(network: Network) -> bool:
    return not any(isinstance(adapter, ResolvedMlpHead) for adapter in network.adapters)


def _automatic_ids(spec: Spec, record: TokenizerRecord, network: Network) -> set[int]:
    """The tokens that the job may label, and that the base model never trained."""
    if spec.tokenizer.train_tokens != "auto" or spec.model.init != "pretrained" or not _predicts_tokens(network):
        return set()
    return set(record.labelled_ids).intersection(record.untrained_ids or ())


def _matrix_of(module: str, network: Network, graph: ModelGraph) -> _Matrix | None:
    """The weight of a plain embedding or linear layer that the model calls. None for any other module."""
    layer = next((each for each in graph.modules if each.name == module), None)
    is_plain = layer is not None and (layer.kind == "embedding" or (isinstance(layer, Linear) and not layer.transposed))
    if not is_plain or not is_called(module, graph):
        return None
    names = {f"{module}.weight", f"{module}.base_layer.weight"}
    for weight in network.weights:
        if names.intersection(weight.names) and isinstance(weight.origin, BaseOrigin | Extended):
            return _Matrix(module, weight, weight.origin)
    return None


def _frozen_matrices(network: Network, graph: ModelGraph) -> dict[_Role, _Matrix] | None:
    """The matrices that no adapter trains whole. None: one of them is not plain."""
    modules: dict[_Role, str | None] = {"embedding": graph.embedding}
    if _predicts_tokens(network):
        modules["head"] = graph.head
    frozen = {}
    for role, module in modules.items():
        if module is None or (matrix := _matrix_of(module, network, graph)) is None:
            return None
        if not matrix.weight.trainable:
            frozen[role] = matrix
    return frozen


def _decision(rows: ResolvedTokenRows, record: TokenizerRecord, elements: int) -> Decision:
    texts = {token.id: token.text for token in (*record.added_tokens, *record.new_tokens)}
    named = ", ".join(texts.get(token, f"token {token}") for token in rows.ids[:_MOST_TOKENS_NAMED])
    if len(rows.ids) > _MOST_TOKENS_NAMED:
        named += f" and {len(rows.ids) - _MOST_TOKENS_NAMED:,} more"
    places = " and the ".join(matrix.role for matrix in rows.matrices)
    reason = f"{elements:,} trained parameters"
    if rows.only_if_labelled:
        reason += ", if the data labels one of these tokens, which the base model never trained"
    return Decision(subject=rows.scheme, choice=f"{named} in the {places}", reason=reason)


def _with_rows(
    network: Network,
    frozen: dict[_Role, _Matrix],
    ids: tuple[int, ...],
    record: TokenizerRecord,
    only_if_labelled: bool,
) -> Network:
    copies: dict[str, Weight] = {}
    matrices = []
    for role, (module, weight, base) in frozen.items():
        if base.base_name not in copies:
            origin = RowsOf(matrix=base, matrix_rows=weight.shape[0], ids=ids)
            shape = (len(ids), weight.shape[1])
            copies[base.base_name] = Weight(f"{TOKEN_ROWS}.{role}", shape, origin, True, keep_fp32=weight.keep_fp32)
        rows = copies[base.base_name].name
        matrices.append(TokenMatrix(role=role, module=module, base_name=base.base_name, rows=rows))
    resolved = ResolvedTokenRows(
        init_from=next((adapter.init_from for adapter in network.adapters if adapter.init_from), None),
        weights=tuple(weight.name for weight in copies.values()),
        ids=ids,
        matrices=tuple(matrices),
        only_if_labelled=only_if_labelled,
    )
    decision = _decision(resolved, record, sum(weight.elements for weight in copies.values()))
    return replace(
        network,
        weights=(*network.weights, *copies.values()),
        adapters=(*network.adapters, resolved),
        decisions=(*network.decisions, decision),
    )


def attach_token_rows(
    network: Network, spec: Spec, record: TokenizerRecord | None, graph: ModelGraph, stored_size: int
) -> Checked[Network]:
    """`network` has the spec's adapters. `stored_size` is the vocabulary before it was extended to the graph's."""
    if record is None or tunes_whole_model(network.adapters):
        return Success(network)
    size = graph.vocab_size
    asked = {*record.trained_ids, *range(stored_size, size)}
    automatic = {token for token in _automatic_ids(spec, record, network) if token < size}
    if not asked and not automatic:
        return Success(network)
    if asked and max(asked) >= size:
        message = f"token {max(asked)} is outside the model's vocabulary of {size}, so it has no row to train"
        return Failure((codes.INVALID_VALUE.at("tokenizer.train_tokens", message, "leave it out"),))
    frozen = _frozen_matrices(network, graph)
    if frozen is None and asked:
        message = f"{graph.architecture} does not call a plain embedding and head, so single rows cannot be trained"
        hint = "train the whole model, or use only tokens that it knows"
        return Failure((codes.ADAPTER_CONFLICT.at("tokenizer", message, hint),))
    if not frozen:
        return Success(network)
    return Success(_with_rows(network, frozen, tuple(sorted(asked | automatic)), record, only_if_labelled=not asked))
