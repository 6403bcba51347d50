"""`data.columns`, and the keys that choose the system prompt and the labelled turns."""

import pytest

from shardplan import ShardplanError, read_spec
from tests.data.projects import Project, assistant, chat, system, user

FORMAT = {"prompt": ["Q: {ask} ({about})\nA:", "Q: {ask} {{}}\nA:"], "completion": " {reply}"}
TWO_TURNS = chat(user("a"), assistant("b"), user("c"), assistant("d"))


def test_a_row_takes_the_first_format_with_no_empty_column(project):
    rows = [
        {"ask": "x", "about": "y", "reply": 1},
        {"ask": "x", "about": "", "reply": "z"},
        {"ask": "{x}", "reply": "z"},
    ]
    assert project.texts(*rows, data={"columns": {"format": FORMAT}}) == [
        "Q: x (y)\nA:« 1</s>»",
        "Q: x {}\nA:« z</s>»",
        "Q: {x} {}\nA:« z</s>»",
    ]


def test_a_formatted_prompt_and_its_completion_are_tokenised_apart(tmp_path):
    project = Project(tmp_path).with_tokenizer(merges=[("a", "b")], adds_bos=True)
    row, columns = {"prompt": "a", "completion": "b"}, {"format": {"prompt": "{prompt}", "completion": "{completion}"}}
    assert project.texts(row) == ["<s>«ab</s>»"]
    assert project.texts(row, data={"columns": columns}) == ["<s>a«b</s>»"]


def test_a_format_builds_pairs_and_labelled_answers(project):
    pair = {"format": {"prompt": "{q}:", "chosen": "{good}!", "rejected": "{bad}?"}}
    texts = project.texts({"q": "a", "good": "b", "bad": "c"}, objective="dpo", data={"columns": pair})
    assert texts == ["a:«b!</s>»", "a:«c?</s>»"]
    single = {"format": {"prompt": "{q}:", "completion": "{a}"}, "label": "ok"}
    rows = [{"q": "a", "a": "b", "ok": True}, {"q": "c", "a": "d", "ok": False}]
    shown = project.preview(rows, objective="kto", data={"columns": single})
    assert shown.texts == ["a:«b</s>»", "c:«d</s>»"]
    assert [each.side for each in shown.shown] == ["desirable", "undesirable"]


@pytest.mark.parametrize(
    ("row", "problem"), [({"reply": "z"}, "has no ask, only reply"), ({"ask": ["x"], "reply": "z"}, "must be text")]
)
def test_a_format_needs_its_columns_as_text(project, row, problem):
    assert problem in project.refusal(row, data={"columns": {"format": FORMAT}})


@pytest.mark.parametrize("pattern", ["{", "{}", "{a!r}", "{a:>9}"])
def test_a_placeholder_is_only_a_name(project, pattern):
    with pytest.raises(ShardplanError, match="only a column's name"):
        read_spec(project.spec(data={"columns": {"format": {"prompt": pattern, "completion": "{a}"}}}))


def test_alpaca_columns_are_renamed_and_the_others_ignored(project):
    columns = {"instruction": "q", "input": "more", "output": "a", "system": "s", "others": "ignore"}
    rows = [{"q": "x", "more": "y", "a": "z", "s": "t", "text": "no", "image": "no"}, {"q": "x", "a": "z"}]
    assert project.texts(*rows, data={"columns": columns}) == [
        "<|system|>t<|end|>\n<|user|>x\ny<|end|>\n<|assistant|>«z<|end|>»",
        "<|user|>x<|end|>\n<|assistant|>«z<|end|>»",
    ]


def test_an_optional_column_that_no_row_has_is_a_mistake(project):
    data = {"columns": {"instruction": "q", "input": "mroe", "output": "a"}}
    assert "has mroe" in project.refusal({"q": "x", "more": "y", "a": "z"}, data=data)


def test_the_keys_and_roles_of_messages_are_renamed(project):
    columns = {
        "messages": "log",
        "role_key": "who",
        "content_key": "said",
        "roles": {"caller": "user", "agent": "assistant"},
    }
    row = {"log": [{"who": "caller", "said": "a"}, {"who": "agent", "said": "b"}]}
    assert project.texts(row, data={"columns": columns}) == project.texts(chat(user("a"), assistant("b")))


def test_a_pairs_instruction_may_be_text_or_a_conversation(project):
    data = {"columns": {"instruction": "q", "chosen": "chosen", "rejected": "rejected", "others": "ignore"}}
    rows = [{"q": asked, "chosen": "b", "rejected": assistant("c")} for asked in ("a", [user("a")])]
    first_chosen, first_rejected, *second = project.texts(*rows, objective="dpo", data=data)
    assert first_chosen == "<|user|>a<|end|>\n<|assistant|>«b<|end|>»"
    assert second == [first_chosen, first_rejected]


def test_a_system_prompt_is_added_kept_or_replaced(project):
    rows = [chat(user("a"), assistant("b")), chat(system("own"), user("a"), assistant("b"))]

    def starts(**data):
        return [text.partition("<|user|>")[0] for text in project.texts(*rows, data=data)]

    assert starts(system_prompt="new") == ["<|system|>new<|end|>\n", "<|system|>own<|end|>\n"]
    assert starts(drop_system=True) == ["", ""]
    assert starts(drop_system=True, system_prompt="new") == ["<|system|>new<|end|>\n"] * 2


def test_train_on_chooses_the_labelled_tokens(project):
    project.with_tokenizer(stops=("<|end|>",))
    prompted = {"prompt": [user("a")], "completion": [assistant("b")]}
    rows = [TWO_TURNS, prompted, {"prompt": "a", "completion": "b"}]
    whole = "<|user|>a<|end|>\n<|assistant|>b<|end|>\n"
    answers = ["<|user|>a<|end|>\n<|assistant|>«b<|end|>»", "a«b</s>»"]
    assert project.texts(*rows, data={"train_on": "last_answer"}) == [
        f"{whole}<|user|>c<|end|>\n<|assistant|>«d<|end|>»",
        *answers,
    ]
    everything = project.preview(rows, data={"train_on": "all"})
    assert [list(each.example.labels[1:]) for each in everything.shown] == [
        list(each.example.input_ids[1:]) for each in everything.shown
    ]
    assert project.tokenizer.decode(everything.shown[1].example.input_ids) == whole
    assert project.texts(*rows, data={"train_on": "all_but_prompts"}) == [everything.texts[0], *answers]


def test_short_examples_are_dropped_and_counted(project):
    shown = project.preview([{"text": "ab"}, {"text": "abc"}], data={"min_length": 4})
    assert (len(shown.texts), shown.counts["dropped"], shown.counts["dropped_tokens"]) == (1, 1, 3)
    with pytest.raises(ShardplanError, match="dropped for their length"):
        project.preview([{"text": "ab"}], data={"min_length": 4})


def test_the_own_template_is_used_if_it_has_the_marker(project):
    row, other = chat(user("a"), assistant("b")), "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert project.texts(row, tokenizer={"own_template": "<|end|>", "chat_template": other}) == project.texts(row)
    assert project.texts(row, tokenizer={"own_template": "[INST]", "chat_template": other}) == ["a</s>«b</s>»"]
    lacking = {"own_template": ["<|end|>", "not:add_generation_prompt"], "chat_template": other}
    assert project.texts(row, tokenizer=lacking) == ["a</s>«b</s>»"]
    assert "does not write [INST]" in project.refusal(row, tokenizer={"own_template": "[INST]"})


def test_another_bos_token_than_the_tokenizers_is_refused(project):
    assert project.texts({"text": "a"}, tokenizer={"bos_token": "<s>"}) == project.texts({"text": "a"})
    assert "cannot change to <b>" in project.refusal({"text": "a"}, tokenizer={"bos_token": "<b>"})
