"""Refuses an adapter that is asked to learn a token that it cannot."""

import json
from collections.abc import Collection

from shardplan.data.encoding import Encoder
from shardplan.data.rows import listed
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import token_rows_in


def leaves_rows_frozen(plan: Plan) -> bool:
    """Whether the head is a frozen, pretrained one, and the spec has not chosen the rows to train."""
    request = plan.tokenizer_request
    if plan.model.init == "random" or (request and request.settings.train_tokens != "auto"):
        return False
    return not any(each.trainable and each.shape[:1] == (plan.model.vocab_size,) for each in plan.layout.parameters)


def require_learnable(plan: Plan, labelled_ids: Collection[int], encoder: Encoder) -> None:
    """Untrained tokens share a row of the head, so while it is frozen none can become likelier than the others."""
    if plan.tokenizer is None or not leaves_rows_frozen(plan):
        return
    rows = token_rows_in(plan.adapters)
    untrained = sorted(set(labelled_ids).intersection(plan.tokenizer.untrained_ids or ()))
    if frozen := [each for each in untrained if rows is None or each not in rows.ids]:
        names = {each: encoder.vocabulary.decode([each]) for each in untrained}
        message = f"the data labels {listed(names[each] for each in frozen)}, which the base model never trained"
        setting = json.dumps(list(names.values()), ensure_ascii=False)
        hint = f"set tokenizer.train_tokens: {setting}, so that the adapter trains their rows"
        raise ShardplanError(codes.UNTRAINED_TOKEN.at("tokenizer.train_tokens", message, hint))
