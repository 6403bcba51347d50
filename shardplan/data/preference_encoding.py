"""Turns the forms of a row's answers into tokens and labels."""

from shardplan.data.encoding import Encoder
from shardplan.data.examples import IGNORED, Example
from shardplan.data.forms import Texts
from shardplan.data.preference_forms import PreferenceForm
from shardplan.data.preferences import Answer, Preference


def _from_one_start(sequences: list[Example]) -> list[Example]:
    """A token that straddles the prompt's end belongs to its answer. The other answer must then start as early."""
    start = min(list(each.labels).count(IGNORED) for each in sequences)
    return [Example(each.input_ids, [*[IGNORED] * start, *each.input_ids[start:]]) for each in sequences]


def encode_preference(form: PreferenceForm, encoder: Encoder, place: str) -> Preference:
    """Before its length is limited."""
    sides = [encoder.encode(answer, place) for answer in form.answers]
    if encoder.settings.is_scored:  # any token may turn out to be the last
        sides = [[Example(each.input_ids, each.input_ids) for each in side] for side in sides]
    elif len(sides) > 1 and isinstance(form.answers[0], Texts):
        sides = [[each] for each in _from_one_start([sequence for (sequence,) in sides])]
    return Preference(tuple(Answer(tuple(side)) for side in sides), form.mark)


def scored_at_the_end(preference: Preference, pad_id: int | None) -> Preference:
    """Labels the token at which transformers reads a classifier's score: the last that is not its padding token."""
    answers = []
    for sequence in preference.sequences:
        ids = list(sequence.input_ids)
        while len(ids) > 2 and ids[-1] == pad_id:
            ids.pop()
        answers.append(Answer((Example(ids, [*[IGNORED] * (len(ids) - 1), ids[-1]]),)))
    return Preference(tuple(answers), preference.mark)
