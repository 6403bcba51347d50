"""How a peer's examples become micro-batches. A step keeps its examples, whatever their order inside it."""

import torch
from tokenizers import Tokenizer, models
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, PreTrainedTokenizerFast

from benchmarks.examples import IGNORED, Row
from benchmarks.peers import Peer


def padding_tokenizer() -> PreTrainedTokenizerFast:
    """The rows are already ids, but TRL and the padding collator each want a tokenizer."""
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def _tokens(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def _even_parts(rows: list[Row], count: int) -> list[list[Row]]:
    """Parts with as many rows each, and about as many tokens."""
    parts: list[list[Row]] = [[] for _ in range(count)]
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        min((part for part in parts if len(part) < len(rows) // count), key=_tokens).append(row)
    return parts


def balanced(step: list[Row], ranks: int, passes: int) -> list[Row]:
    """In the order in which the Trainer, which gives the ranks a micro-batch each in turn, loads them evenly."""
    shares = [_even_parts(share, passes) for share in _even_parts(step, ranks)]
    return [row for turn in zip(*shares, strict=True) for micro_batch in turn for row in micro_batch]


class Collator:
    def __init__(self, peer: Peer, longest: int) -> None:
        self._peer, self._longest = peer, longest
        self._padded = DataCollatorForSeq2Seq(padding_tokenizer())
        self._joined = DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    def __call__(self, rows: list[Row]) -> dict:
        peer = self._peer
        if peer.batching == "padding-free":
            # One bound for the whole run, so that compiled blocks see no new number.
            batch = self._joined(rows) | {"max_length_q": self._longest, "max_length_k": self._longest}
        else:
            batch = dict(self._padded(rows))
        # Causal attention never looks at padding on the right, and is faster with no mask. TRL counts tokens by it.
        if peer.batching in ("single", "grouped") and not peer.trl:
            del batch["attention_mask"]
        if peer.labelled_logits:
            targets = batch["labels"][:, 1:]
            positions = torch.nonzero((targets != IGNORED).any(0))[:, 0]
            batch |= {"logits_to_keep": positions, "shift_labels": targets[:, positions].contiguous()}
        return batch
