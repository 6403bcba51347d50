"""Encodes a chunk of rows: the unit of work of `check` and of each tokenising process."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardplan.data.chat.messages import Chat
from shardplan.data.encoding import Encoder
from shardplan.data.examples import Boundary, Example
from shardplan.data.forms import Form, PlainText, form_of
from shardplan.data.overflow import split, truncate
from shardplan.data.preference_encoding import encode_preference, scored_at_the_end
from shardplan.data.preference_forms import preference_forms
from shardplan.data.preferences import Preference
from shardplan.data.rows import Row, bad_data
from shardplan.data.scores import score_of
from shardplan.data.settings import EncodingSettings
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import OnPreferences, Sft

_Stored = tuple[Example, Boundary]


@dataclass
class Tally:
    """What happened to the rows."""

    counts: Counter[str] = field(default_factory=Counter)
    """By the name of a field of `PreparedData`."""
    refused: int = 0
    """Examples that are too long, where nothing says what to do with them."""
    longest_refused: tuple[int, str] = (0, "")
    """Its length, and its place."""
    labelled_ids: set[int] = field(default_factory=set)
    """The stop tokens and untrained tokens among the labels."""

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.refused += other.refused
        self.longest_refused = max(self.longest_refused, other.longest_refused, key=lambda each: each[0])
        self.labelled_ids |= other.labelled_ids

    def require_no_refusal(self, settings: EncodingSettings) -> None:
        if self.refused:
            max_length = settings.max_length
            ways = "split, truncate or drop" if isinstance(settings.objective, Sft) else "truncate or drop"
            length, place = self.longest_refused
            others = f", and so do {self.refused - 1:,} shorter examples" if self.refused > 1 else ""
            message = f"{place} has {length:,} tokens, which passes the default max_length of {max_length:,}{others}"
            hint = f"set data.max_length: {length} to keep them, or data.overflow to {ways}"
            raise ShardplanError(codes.ROW_TOO_LONG.at("data.max_length", message, hint))


@dataclass
class Chunk:
    examples: list[Example] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)
    """What ends with each example."""
    errors: list[ShardplanError] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


def _may_truncate(lengths: Sequence[int], place: str, settings: EncodingSettings, tally: Tally) -> bool:
    """Counts an example that is too long and is not split. A pair has a length for each side."""
    if settings.overflow == "drop":
        tally.counts.update(dropped=1, dropped_tokens=sum(lengths))
        return False
    if settings.overflow is None and settings.refuses_truncation:
        tally.add(Tally(refused=1, longest_refused=(max(lengths), place)))
        return False
    tally.counts.update(truncated=1, truncated_tokens=sum(max(each - settings.max_length, 0) for each in lengths))
    return True


def _is_long_enough(lengths: Sequence[int], settings: EncodingSettings, tally: Tally) -> bool:
    """Counts an example that is not. A pair has a length for each side."""
    if max(lengths) >= (settings.min_length or 0):
        return True
    tally.counts.update(dropped=1, dropped_tokens=sum(lengths))
    return False


def _fitted(example: Example, is_document: bool, place: str, encoder: Encoder, tally: Tally) -> Iterator[Example]:
    settings = encoder.settings
    length, max_length = len(example.input_ids), settings.max_length
    overflow = settings.overflow or ("split" if is_document and not settings.is_scored else None)
    if length <= max_length:
        yield example
    elif overflow == "split":
        tally.counts["split"] += 1
        pieces = split(example, max_length, settings.tokenizer.bos_id if settings.tokenizer else None)
        yield from (piece for piece in pieces if piece.label_count)
    elif _may_truncate([length], place, settings, tally):
        yield truncate(example, max_length)


def _examples_of(row: Row, form: Form, encoder: Encoder, tally: Tally) -> Iterator[list[Example]]:
    """For each of the row's whole examples, what is kept of it within `max_length`."""
    settings = encoder.settings
    score = score_of(row, settings.objective)
    wholes = encoder.encode(form, row.place)
    tally.counts["unlabelled"] += not wholes
    if isinstance(form, Chat) and form.is_instruction:
        tally.counts["instructions"] += 1
    for whole in wholes:
        scored = whole if score is None else replace(whole, score=score)
        fitted = _fitted(scored, isinstance(form, PlainText), row.place, encoder, tally)
        pieces = [piece for piece in fitted if _is_long_enough([len(piece.input_ids)], settings, tally)]
        tally.counts["unlabelled"] += sum(not piece.label_count for piece in pieces)
        if kept := [piece for piece in pieces if piece.label_count or settings.as_in_format_1]:
            yield kept


def _fitted_preference(whole: Preference, place: str, settings: EncodingSettings, tally: Tally) -> Preference | None:
    """None if it is left out."""
    lengths = [answer.length for answer in whole.answers]
    if not _is_long_enough(lengths, settings, tally):
        return None
    is_too_long = max(lengths) > settings.max_length
    if is_too_long and not _may_truncate(lengths, place, settings, tally):
        return None
    kept = Preference(tuple(answer.truncated(settings.max_length) for answer in whole.answers), whole.mark)
    has_lost_its_difference = is_too_long and kept.answers[:1] == kept.answers[1:]
    if has_lost_its_difference or not all(answer.label_count for answer in kept.answers):
        tally.counts["unlabelled"] += 1
        return None
    return scored_at_the_end(kept, settings.pad_id) if settings.is_scored else kept


def _preferences_in(row: Row, objective: OnPreferences, encoder: Encoder, tally: Tally) -> Iterator[_Stored]:
    for form in preference_forms(row, objective):
        tally.counts["instructions"] += isinstance(form.answers[0], Chat) and form.answers[0].is_instruction
        whole = encode_preference(form, encoder, row.place)
        if kept := _fitted_preference(whole, row.place, encoder.settings, tally):
            yield from kept.stored()


def _examples_in(row: Row, encoder: Encoder, tally: Tally) -> Iterator[_Stored]:
    if isinstance(objective := encoder.settings.objective, OnPreferences):
        yield from _preferences_in(row, objective, encoder, tally)
        return
    form = form_of(row, encoder.settings.is_scored)
    inner = Boundary.PIECE if isinstance(form, PlainText) else Boundary.NONE
    for *pieces, last in _examples_of(row, form, encoder, tally):
        yield from ((piece, inner) for piece in pieces)
        yield last, Boundary.TURN if isinstance(form, Chat) else inner


def encode_chunk(rows: Iterable[Row | ShardplanError], encoder: Encoder) -> Chunk:
    """An error in place of a row is passed on, so that errors stay in the order of their rows."""
    chunk, tokenizer = Chunk(), encoder.settings.tokenizer
    for row in rows:
        try:
            if isinstance(row, ShardplanError):
                raise row
            found = list(_examples_in(row, encoder, chunk.tally))
        except ShardplanError as error:
            chunk.errors.append(error)
            if error.diagnostics[0].code != codes.BAD_DATA.slug:  # every row would have it
                break
        else:
            chunk.tally.counts["rows"] += not row.continues
            for example, boundary in found:
                chunk.examples.append(example)
                chunk.boundaries.append(boundary)
            if found and not row.continues:
                chunk.boundaries[-1] = Boundary.ROW
    if tokenizer and not encoder.settings.is_scored:
        watched = {*tokenizer.stop_ids, *tokenizer.labelled_ids, *(tokenizer.untrained_ids or ())}
        for example in chunk.examples:
            chunk.tally.labelled_ids |= watched.intersection(example.labels[1:])
    return chunk


def nothing_to_learn(source: object, tally: Tally) -> ShardplanError:
    if not tally.counts["rows"]:
        return bad_data(f"{source} has no rows", "a table's first line names its columns, and the rows follow")
    if dropped := tally.counts["dropped"]:
        message = f"there is nothing to learn from {source}: {dropped:,} examples were dropped for their length"
        return bad_data(message, "check data.max_length and data.min_length")
    message = f"there is nothing to learn from {source}: no example has a labelled token within max_length"
    return bad_data(message, "check data.max_length, and that conversations have assistant turns")
