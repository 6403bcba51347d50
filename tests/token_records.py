"""Tokenizer records built by hand, and plans that are compiled from them."""

from shardplan import compile_plan
from shardplan.models.locks import load_lock
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.graph.tokenizer import Token, TokenizerRecord
from tests.jobs import share_model, spec_for


def record_for(spec, known, untrained=(), **fields):
    """As inspection would give it for a tokenizer of `known` tokens, where `train_tokens` names them by their ids."""
    settings = spec.tokenizer
    new = tuple(Token(text=text, id=known + place) for place, text in enumerate(settings.add_tokens))
    listed = () if settings.train_tokens == "auto" else tuple(map(int, settings.train_tokens))
    found = {
        "digest": "files",
        "size": known + len(new),
        "settings": settings,
        "new_tokens": new,
        "trained_ids": (*listed, *(token.id for token in new)),
        "labelled_ids": tuple(untrained or ()),
        "untrained_ids": untrained,
    }
    return TokenizerRecord(**found | fields)


def with_record(lock, spec, known=None, **fields):
    record = record_for(spec, known or lock.graph.vocab_size, **fields)
    return ModelLock(source=lock.source, graph=lock.graph, tokenizer=record)


def new_tokens(count, train=()):
    """A `tokenizer` section."""
    section = {"add_tokens": [f"<new{place}>" for place in range(count)]}
    return section | ({"train_tokens": list(map(str, train))} if train else {})


def plan_with_record(folder, parallel=None, untrained=(), **sections):
    spec = spec_for(parallel, **sections)
    model_alone = spec_for(source=spec.model.source).model
    result = compile_plan(spec, with_record(load_lock(model_alone, folder), spec, untrained=untrained))
    assert result.value_or(None), result.failure()
    return result.unwrap()


def save_tokenizer_of_size(folder, size=256):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def share_model_and_tokenizer(folder, model):
    """An export adds the record's tokens to the tokenizer's files, so it needs some."""
    import torch.distributed as dist

    if dist.get_rank() == 0:
        save_tokenizer_of_size(folder)
    return share_model(folder, model)
