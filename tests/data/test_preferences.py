"""Rows of preference data, as their exact tokens and labels."""

import csv
import json

import pytest

from shardplan import check_file, load_plan
from shardplan.data.preference_files import open_examples
from shardplan.reports.examples import marked
from shardplan.training.preparation import prepare_data
from tests.data.projects import PLAIN, Project, assistant, chat, system, user
from tests.jobs import shardplan, write_config

ASKED = "<|user|>Q<|end|>\n<|assistant|>"
AS_CHAT = [f"{ASKED}«yes<|end|>»", f"{ASKED}«no<|end|>»"]
SIDES = {"chosen": "yes", "rejected": "no"}
# Only the last turn keeps its text, so no sequence holds two answers.
FORGETFUL = PLAIN.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '-' }}")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).with_tokenizer(stops=("<|end|>",))


def pair(chosen, rejected, **columns):
    return {"chosen": chosen, "rejected": rejected, **columns}


@pytest.mark.parametrize(
    "row",
    [
        pair([assistant("yes")], [assistant("no")], prompt=[user("Q")]),
        pair("yes", "no", prompt=[user("Q")]),
        pair([assistant("yes")], "no", prompt="Q"),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")]),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], prompt=[user("Q")]),
        pair(
            [user("Q"), assistant("yes")],
            [user("Q"), assistant("no")],
            prompt="Q\n",
            messages=[user("Q"), assistant("yes")],
        ),
        pair(assistant("yes"), assistant("no"), messages=[user("Q")]),
        pair([assistant("yes")], [assistant("no")], messages=[user("Q"), assistant("yes")]),
        pair(
            {"from": "gpt", "value": "yes"},
            {"from": "gpt", "value": "no"},
            conversations=[{"from": "human", "value": "Q"}],
        ),
        pair("yes", "no", instruction="Q", input=""),
        pair([assistant("yes")], [assistant("no")], instruction="Q"),
        pair("yes", "no", prompt=json.dumps([user("Q")])),
        pair("yes", "no", messages=[user("Q"), assistant("yes")]),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], conversation=[{"input": "Q", "output": "a"}]),
        pair([user("Q"), assistant("yes")], "no", messages=[user("Q"), assistant("yes")]),
        pair("yes", "no", messages=[user("Q"), assistant("no")], prompt="Q"),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], prompt=""),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], prompt="Human: Q"),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], prompt=[{"from": "human", "value": "Q"}]),
    ],
)
def test_every_way_to_write_a_conversations_pair_gives_the_same_tokens(project, row):
    assert project.texts(row, objective="dpo") == AS_CHAT


@pytest.mark.parametrize(
    "row",
    [
        pair("yes", "no", instruction="Q", system="S"),
        pair("yes", "no", prompt=[user("Q")], messages=[system("S"), user("Q")]),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], messages=[system("S")]),
        pair("yes", "no", prompt="Q", messages=[system("S"), user("Q")]),
        pair([user("Q"), assistant("yes")], [user("Q"), assistant("no")], prompt=[system("S"), user("Q")]),
        pair(*([system("S"), user("Q"), assistant(each)] for each in SIDES.values()), prompt=[user("Q")]),
    ],
)
def test_a_system_prompt_comes_once_from_wherever_it_is(project, row):
    assert project.texts(row, objective="dpo") == [f"<|system|>S<|end|>\n{each}" for each in AS_CHAT]


def test_a_prompt_that_is_mapped_as_an_instruction_makes_every_row_a_conversation(project):
    rows = [pair("yes", "no", prompt="Q", system=each) for each in ("", "S")]
    texts = project.texts(*rows, objective="dpo", data={"columns": {"instruction": "prompt"}})
    assert texts == [*AS_CHAT, *(f"<|system|>S<|end|>\n{each}" for each in AS_CHAT)]


def test_an_answer_may_be_json(project):
    row = pair('{"from": "a", "value": "1"}', '{"role": "b"}', prompt="Q ")
    assert project.texts(row, objective="dpo") == ['Q «{"from": "a", "value": "1"}</s>»', 'Q «{"role": "b"}</s>»']


def test_a_table_may_hold_the_sides_as_json(project):
    with (project.folder / "rows.csv").open("w", newline="") as file:
        sides = (json.dumps([user("Q"), assistant(each)]) for each in SIDES.values())
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], ["Q", *sides]])
    assert project.preview(data={"path": "rows.csv"}, objective="orpo").texts == AS_CHAT


def test_text_gets_the_end_token_and_its_prompt_may_be_implied(project):
    expected = ["Is it? «yes</s>»", "Is it? «no</s>»"]
    assert project.texts(pair("yes", "no", prompt="Is it? "), objective="simpo") == expected
    assert project.texts(pair("Is it? Sure", "Is it? Sorry"), objective="simpo") == [
        "Is it?« Sure</s>»",
        "Is it?« Sorry</s>»",
    ]
    assert project.texts(pair("Hi there", "Hiya", prompt="Hi"), objective="simpo") == [
        "Hi«Hi there</s>»",
        "Hi«Hiya</s>»",
    ]
    assert project.texts(pair("Is it? yes", "Is it? no", prompt="Is it? "), objective="simpo") == expected
    columns = {"prompt": "q", "rejected": "rejected_response"}
    row = {"q": "Is it? ", "chosen": "yes", "rejected_response": "no"}
    assert project.texts(row, objective="simpo", data={"columns": columns}) == expected


def test_both_answers_start_where_a_token_of_either_straddles_the_prompt(tmp_path):
    project = Project(tmp_path).with_tokenizer(merges=[("b", "c")])
    assert project.texts(pair("cd", "x", prompt="ab"), objective="dpo") == ["a«bcd</s>»", "a«bx</s>»"]


def test_turns_that_both_sides_have_are_the_prompt(project):
    start = [system("S"), user("1"), assistant("a"), user("2")]
    chosen, rejected = project.texts(
        pair([*start, assistant("b"), user("3"), assistant("c")], [*start, assistant("d")]), objective="dpo"
    )
    prompt = "<|system|>S<|end|>\n<|user|>1<|end|>\n<|assistant|>a<|end|>\n<|user|>2<|end|>\n<|assistant|>"
    assert chosen == f"{prompt}«b<|end|>»\n<|user|>3<|end|>\n<|assistant|>«c<|end|>»"
    assert rejected == f"{prompt}«d<|end|>»"


def test_an_answer_whose_turns_the_template_rewrites_is_several_sequences_of_one_pair(tmp_path):
    project = Project(tmp_path).with_tokenizer(FORGETFUL, stops=("<|end|>",))
    row = pair([assistant("a"), user("R"), assistant("b")], [assistant("c")], prompt=[user("Q")])
    found = project.preview([row, row], objective="dpo")
    assert [(each.number, each.side) for each in found.shown[:4]] == [
        (1, "chosen"), (1, "chosen"), (1, "rejected"), (2, "chosen")
    ]  # fmt: skip
    assert found.texts[1] == f"{ASKED}-<|end|>\n<|user|>R<|end|>\n<|assistant|>«b<|end|>»"
    assert found.counts["examples"] == 2


def test_a_reward_is_read_at_the_last_token_that_is_not_the_models_padding(project):
    row = pair("yes", "no", prompt="Q ")
    assert project.texts(row, objective="reward") == ["Q yes«</s>»", "Q no«</s>»"]
    assert project.texts(pair("yes", "no", prompt=[user("Q")]), objective="reward")[0] == f"{ASKED}yes<|end|>«\n»"
    write_config(project.model, "llama", **Project.CONFIG, pad_token_id=257)
    assert project.texts(row, objective="reward") == ["Q ye«s»", "Q n«o»"]


def test_each_side_has_max_length_and_a_pair_is_kept_or_lost_whole(project):
    rows = [pair("12345", "1x", prompt="ab"), pair("1", "2", prompt="abcdefgh"), pair("1234a", "1234b", prompt="ab")]
    rows.append(pair("1", "2", prompt="ab"))
    truncated = project.preview(rows, objective="dpo", data={"max_length": 5})
    assert truncated.texts == ["ab«123»", "ab«1x</s>»", "ab«1</s>»", "ab«2</s>»"]
    assert [truncated.counts[name] for name in ("examples", "truncated", "unlabelled")] == [2, 3, 2]
    dropped = project.preview(rows, objective="dpo", data={"max_length": 5, "overflow": "drop"})
    assert (dropped.texts, dropped.counts["dropped"]) == (truncated.texts[2:], 3)
    assert "has 3,003 tokens" in project.refusal(pair("1", "2" * 3000, prompt="ab"), objective="dpo")


@pytest.mark.parametrize(
    ("objective", "row", "problem"),
    [
        ("dpo", {"prompt": "Q", "chosen": "a"}, "line 1 has no rejected"),
        ("dpo", {"prompt": "Q", "completion": "a", "label": True}, "use objective: kto"),
        ("dpo", pair("yes", "no", question="Q"), "data.columns: {prompt: question}"),
        ("dpo", pair([assistant("yes")], [assistant("no")], question="Q"), "data.columns: {prompt: question}"),
        ("dpo", pair("It is so", "It is not", system="S", question="Q"), "{instruction: question}"),
        ("dpo", pair([assistant("yes")], [assistant("no")], context=[user("Q")]), "data.columns: {prompt: context}"),
        ("dpo", pair([user("Q"), assistant("a")], [user("Q"), assistant("b")], prompt="R"), "prompt is not a prompt"),
        ("dpo", pair("yes", "no", messages=[user("Q"), assistant("old")]), "messages is not a prompt"),
        ("dpo", pair([user("Q"), assistant("a")], [user("Q"), assistant("b")], prompt="A text. Q"), "not a prompt"),
        ("dpo", pair([user("Q"), assistant("a")], [user("R"), assistant("b")]), "different prompts, from message 1"),
        ("dpo", pair("yes", "no", prompt="Translate", input="chat"), "may have its prompt in input"),
        ("dpo", pair("The capital", "The city", task="Q"), "may have its prompt in task"),
        ("dpo", pair("yes", "no", prompt="Q", system="S"), "data.columns.instruction"),
        ("dpo", pair(repr([assistant("yes")]), "no", prompt="Q"), "as Python prints them"),
        ("kto", pair("yes", "no", prompt="Q", label=False), "its label would be ignored"),
        ("dpo", pair(3, "no", prompt="Q"), "chosen must be text or messages"),
        ("kto", pair([user("Q"), assistant("a")], [user("Q"), user("b")]), "rejected has no assistant turn"),
        ("dpo", pair("yes", "no", prompt="Q", images=["a.png"]), "only text can be trained"),
        ("reward", pair("yes", "no", prompt="Q", margin="wide"), "margin must be a number"),
        ("kto", {"prompt": "Q", "completion": "a"}, "has no label"),
        ("kto", {"prompt": "Q", "completion": "a", "label": 3}, "label must be true or false"),
        ("sft", pair("yes", "no", prompt="Q"), "set objective: dpo"),
    ],
)
def test_a_bad_row_is_named(project, objective, row, problem):
    assert problem in project.refusal(row, objective=objective)


def test_kto_takes_labelled_rows_and_both_sides_of_a_pair(project):
    rows = [
        {"prompt": "Q ", "completion": "a", "label": "False"},
        chat(user("Q"), assistant("a"), user("R"), assistant("b"), kto_tag=True),
        pair("yes", "no", prompt=[user("Q")]),
    ]
    found = project.preview(rows, objective="kto")
    assert found.texts == ["Q «a</s>»", f"{ASKED}a<|end|>\n<|user|>R<|end|>\n<|assistant|>«b<|end|>»", *AS_CHAT]
    assert [each.side for each in found.shown] == ["undesirable", "desirable", "desirable", "undesirable"]


def test_ktos_answer_is_the_completion_or_the_last_turn_of_a_whole_conversation(project):
    earlier = [user("Q"), assistant("a"), user("R")]
    rows = [{"messages": earlier, "completion": "b"}, {"prompt": "Q", "completion": [*earlier, assistant("b")]}]
    texts = project.texts(*(row | {"label": True} for row in rows), objective="kto")
    assert texts == [f"{ASKED}a<|end|>\n<|user|>R<|end|>\n<|assistant|>«b<|end|>»"] * 2


@pytest.mark.parametrize(("name", "hint"), [("ipo", "{name: dpo, loss: ipo}"), ("DPO", "dpo"), ("", "")])
def test_an_unknown_objective_is_an_error_at_its_key(project, name, hint):
    (found,) = check_file(project.spec([pair("yes", "no", prompt="Q")], objective=name)).diagnostics
    assert (found.path, hint in found.hint) == ("objective", True)


def opened(project, rows, **sections):
    plan = load_plan(project.spec(rows, **sections))
    return open_examples(plan, prepare_data(plan, project.folder, project.folder).data, project.folder)


def test_a_mismatched_pair_has_the_answer_of_the_next_row_with_another_prompt(project):
    answers = [("a", "1"), ("a", "2"), ("bbbb", "3"), ("c", "4444")]
    rows = [{"prompt": prompt, "completion": answer, "label": True} for prompt, answer in answers]
    data, _ = opened(project, rows, objective="kto", data={"max_length": 6})
    others = data.batch([3, 0, 1, 2]).mismatched.fetch(range(4))
    texts = [marked(each.sequences[0], project.tokenizer.decode) for each in others]
    assert texts == ["c«1</s>»", "a«3</s>»", "a«3</s>»", "bbbb«44»"]


def test_a_pair_is_held_out_whole_and_keeps_its_margin(project):
    rows = [pair("y" * number, "n", prompt=f"{number} ", margin=number) for number in range(1, 10)]
    trained, held_out = opened(project, rows, objective="reward", data={"eval": {"fraction": 0.3}})
    assert (len(trained), len(held_out)) == (6, 3)
    found = {
        each.mark: [project.tokenizer.decode(sequence.input_ids) for sequence in each.sequences]
        for data in (trained, held_out)
        for each in map(data.preference, range(len(data)))
    }
    assert found == {number: [f"{number} {'y' * number}</s>", f"{number} n</s>"] for number in range(1, 10)}


def test_the_command_shows_each_side(project):
    spec = project.spec([pair("yes", "no", prompt=[user("Q")])], objective={"name": "dpo", "beta": 0.2})
    assert "Example 1, rejected: 8 tokens, 3 labelled" in shardplan("preview", spec).stdout
    examples = json.loads(shardplan("preview", spec, "--format", "json").stdout)["examples"]
    assert [(each["side"], each["text"]) for each in examples] == list(zip(SIDES, AS_CHAT, strict=True))
