"""The rule for chat, as exact tokens and labels."""

import json

import pytest

from shardplan.api import load_plan
from shardplan.data.chat.rendering import CannotRender, Renderer
from shardplan.data.order import Order
from shardplan.data.token_files import open_data
from shardplan.training.preparation import prepare_data
from tests.data.naive_rule import CONVERSATIONS, held_against_the_rule
from tests.data.projects import PLAIN, assistant, call, chat, result, schema, system, user
from tests.data.templates import TEMPLATES
from tests.jobs import write_rows

TWO_TURNS = (user("a"), assistant("b"), user("c"), assistant("d"))
THOUGHTS = (user("a"), assistant("b", reasoning_content="x"), user("c"), assistant("d", thinking="y"))
TIDE = call("tide", {"port": "Dover"})


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_kind_of_template_follows_the_rule_applied_naively(project, name):
    project.with_tokenizer(TEMPLATES[name])
    counts = {kind: held_against_the_rule(project, row) for kind, row in CONVERSATIONS.items()}
    assert counts["plain"] == 1 and counts["long"] in (1, 15)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("plain", TWO_TURNS, ["<|user|>a<|end|>\n<|assistant|>«b<|end|>»\n<|user|>c<|end|>\n<|assistant|>«d<|end|>»"]),
        ("plain", [assistant("hi"), user("bye")], ["<|assistant|>«hi<|end|>»"]),
        ("plain", [user("a"), assistant("b<|end|>")], ["<|user|>a<|end|>\n<|assistant|>«b<|end|>»"]),
        ("closes the conversation", TWO_TURNS[:2], ["<|user|>a<|end|>\n<|assistant|>«b<|end|>»"]),
        ("no markers", TWO_TURNS[:2], ["user: a\n\nassistant:« b</s>»"]),
        (
            "last thought",
            THOUGHTS,
            [
                "<|user|>a<|end|><|assistant|>«<think>x</think>b<|end|>»",
                "<|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>«<think>y</think>d<|end|>»",
            ],
        ),
        ("thinking off", THOUGHTS[:2], ["<|user|>a<|end|><|assistant|><think>«x</think>b<|end|>»"]),
        ("thinking off", TWO_TURNS[:2], ["<|user|>a<|end|><|assistant|><think></think>«b<|end|>»"]),
        ("strips thoughts", THOUGHTS[:2], ["<|user|>a<|end|><|assistant|><think>«x</think>b<|end|>»"]),
        (
            "strips thoughts",
            [user("a"), assistant("<think>b</think> b")],
            ["<|user|>a<|end|><|assistant|><think>«b</think> b<|end|>»"],
        ),
        ("strips thoughts", TWO_TURNS[:2], ["<|user|>a<|end|><|assistant|><think>«</think>b<|end|>»"]),
        (
            "system moves",
            [system("S"), *TWO_TURNS],
            [
                "<|user|>S: a<|end|><|assistant|>«b<|end|>»",
                "<|user|>a<|end|><|assistant|>b<|end|><|user|>S: c<|end|><|assistant|>«d<|end|>»",
            ],
        ),
    ],
)
def test_each_turn_is_trained_as_it_is_served(project, template, messages, expected):
    assert project.with_tokenizer(TEMPLATES[template]).texts(chat(*messages)) == expected


def test_the_next_role_is_the_stop_where_nothing_else_ends_a_turn(project):
    project.with_tokenizer(TEMPLATES["next role stops"], stops=["</s>", "<|user|>", "<|tool|>"])
    messages = [*TWO_TURNS[:3], assistant(None, tool_calls=[TIDE]), result("r"), assistant("e")]
    assert project.texts(chat(*messages)) == [
        "<|user|>a<|assistant|>«b<|user|>»c<|assistant|>"
        '«{"name": "tide", "arguments": {"port": "Dover"}}<|tool|>»r<|assistant|>«e<|user|>»'
    ]


@pytest.mark.parametrize(
    ("template", "row", "named"),
    [
        ("plain", chat(user("a"), assistant(None, tool_calls=[TIDE])), "would drop the tool call of message 2"),
        ("plain", chat(*TWO_TURNS, tools=[schema("tide")]), "would drop its tools"),
        ("plain", chat(*THOUGHTS), "would drop the reasoning of message 2"),
        ("never thinks", chat(*THOUGHTS), "always closes the thought"),
        ("no system", chat(system("a"), *TWO_TURNS), "would drop the system prompt of message 1"),
        (
            "plain",
            {"prompt": [user("a"), assistant("", tool_calls=[TIDE]), result("r")], "completion": [assistant("b")]},
            "would drop the tool call of message 2",
        ),
    ],
)
def test_a_row_that_would_lose_something_is_refused_with_its_line(project, template, row, named):
    found = project.with_tokenizer(TEMPLATES[template]).refusal(chat(*TWO_TURNS), row)
    assert found.startswith("rows.jsonl, line 2: the chat template") and named in found and "chat_template" in found


def test_a_template_that_cuts_an_answer_is_refused_and_one_that_escapes_it_is_not(project):
    row = chat(user("a"), assistant('say "yes" | "no"'))
    project.with_tokenizer(PLAIN.replace("m.content", "m.content.split('|')[0]"))
    assert "would drop text that the assistant wrote" in project.refusal(row)
    project.with_tokenizer(PLAIN.replace("m.content", "m.content | tojson"))
    assert project.texts(row) == ['<|user|>"a"<|end|>\n<|assistant|>«"say \\"yes\\" | \\"no\\""<|end|>»']


@pytest.mark.parametrize("template", ["calls", "calls as text", "calls printed"])
@pytest.mark.parametrize("arguments", [{"port": "Dover"}, '{"port": "Dover"}'])
def test_arguments_are_written_once_whichever_form_the_row_and_the_template_have(project, template, arguments):
    row = chat(user("a"), assistant(None, tool_calls=[call("tide", arguments)]))
    expected = '<|user|>a<|end|><|assistant|>«<tool_call>tide{"port": "Dover"}</tool_call><|end|>»'
    assert project.with_tokenizer(TEMPLATES[template]).texts(row) == [expected]


def test_tool_rows_as_people_store_them_train_the_same(project):
    tool = schema("tide", "port")
    clean = chat(user("a"), assistant("", tool_calls=[TIDE]), result('{"high": 1}'), assistant("b"), tools=[tool])
    padded_tool = json.loads(json.dumps(tool))
    padded_tool["function"]["parameters"]["properties"]["word"] = None
    padded = chat(
        user([{"type": "text", "text": "a"}]) | {"tool_calls": None},
        assistant(None, tool_calls=[call("tide", {"port": "Dover", "word": None})]),
        result({"high": 1}),
        assistant("b", tool_calls=[], reasoning_content=""),
        tools=[padded_tool],
    )
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "a"},
            {"from": "function_call", "value": json.dumps(TIDE["function"])},
            {"from": "observation", "value": '{"high": 1}'},
            {"from": "gpt", "value": "b"},
        ],
        "tools": json.dumps([tool["function"]]),
    }
    as_text = {"messages": json.dumps(clean["messages"]), "tools": [json.dumps(tool)]}
    first, *others = project.with_tokenizer(TEMPLATES["calls"]).texts(clean, padded, sharegpt, as_text)
    assert json.dumps(tool) in first and others == [first] * 3


def test_text_parts_are_joined_as_the_template_or_a_server_joins_them(project):
    row = chat(user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), assistant("c"))
    assert project.texts(row) == ["<|user|>a\nb<|end|>\n<|assistant|>«c<|end|>»"]
    assert project.with_tokenizer(TEMPLATES["parts only"]).texts(row) == ["<|user|>ab<|end|>\n<|assistant|>«c<|end|>»"]
    assert "a part of type image_url" in project.refusal(chat(user([{"type": "image_url"}]), assistant("c")))


def test_a_turn_of_weight_0_is_only_context(project):
    row = chat(user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1))
    assert project.texts(row) == ["<|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n<|assistant|>«d<|end|>»"]
    assert "a weight other than 0 or 1" in project.refusal(chat(user("a"), assistant("b", weight=0.5)))


def test_no_token_spans_a_prompt_and_its_reply(project):
    project.with_tokenizer(TEMPLATES["no markers"].replace("\n\n", "</s>"), merges=[(":", "Ġ")])
    first, second = project.preview([chat(*TWO_TURNS)]).examples
    encode = project.tokenizer.encode
    assert first.input_ids == encode("user: a</s>assistant:") + encode(" b</s>")
    assert second.input_ids == encode("user: a</s>assistant: b</s>user: c</s>assistant:") + encode(" d</s>")
    assert [label for label in second.labels if label != -100] == encode(" d</s>")


def test_an_adapter_is_also_taught_the_stop_that_peft_takes_from_its_base(project):
    (text,) = project.texts(chat(*TWO_TURNS), adapter={"scheme": "lora"})
    assert text.endswith("«b<|end|>»\n<|user|>c<|end|>\n<|assistant|>«d<|end|></s>»")
    project.with_tokenizer(stops=["<|end|>"])
    assert project.texts(chat(*TWO_TURNS), adapter={"scheme": "lora"})[0].endswith("«d<|end|>»")


def test_the_messages_rendered_grow_linearly_where_prefixes_agree(project, monkeypatch):
    render, counts = Renderer.__call__, []

    def counting(self, messages, *others, **options):
        counts[-1] += len(messages)
        return render(self, messages, *others, **options)

    monkeypatch.setattr(Renderer, "__call__", counting)
    for turns in (1, 50, 200):
        counts.append(0)
        assert len(project.texts(chat(*TWO_TURNS * turns), data={"max_length": 2**14})) == 1
    assert counts[2] < 4.2 * counts[1]


def test_the_date_is_fixed_and_an_option_changes_it(project):
    project.with_tokenizer("{{ strftime_now('%d %b %Y') }}{{ mood }}" + PLAIN)
    row = chat(*TWO_TURNS[:2])
    assert project.texts(row)[0].startswith("01 Jan 2026<|user|>")
    options = {"template_options": {"date": "2031-05-06", "mood": "!"}}
    assert project.texts(row, tokenizer=options)[0].startswith("06 May 2031!<|user|>")


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages[0].__class__.__name__.upper() }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{{ namespace(__html__=1) }}",
        "{{ strftime_now.__globals__.keys() }}",
    ],
)
def test_a_template_cannot_reach_python(text):
    with pytest.raises(CannotRender):
        Renderer(text, {"strftime_now": lambda form: form})([user("a")])


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_arguments_under_other_names_are_kept(project, key):
    row = chat(user("a"), assistant("", tool_calls=[{"name": "tide", key: {"port": "Dover"}}]))
    assert 'tide{"port": "Dover"}' in project.with_tokenizer(TEMPLATES["calls"]).texts(row)[0]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "asistant", "content": "b"}, "under the unknown role asistant"),
        (assistant("b", images=["a.png"]), "only text can be trained"),
        (assistant("", tool_calls=[{"name": "tide", "kwargs": {"a": 1}}]), "with no arguments, but with kwargs"),
        (assistant("<think>and then"), "opened and never closed"),
    ],
)
def test_a_message_that_cannot_be_learnt_as_written_is_refused(project, message, named):
    assert named in project.with_tokenizer(TEMPLATES["strips thoughts"]).refusal(chat(user("a"), message))


def test_a_thought_in_the_usual_tags_gets_the_templates_own(project):
    project.with_tokenizer(TEMPLATES["last thought"].replace("<think>", "<|why|>").replace("</think>", "<|so|>"))
    assert project.texts(chat(user("a"), assistant("<think>\nx\n</think>\n\nb")))[0].endswith(
        "«<|why|>x<|so|>b<|end|>»"
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_examples_of_a_conversation_share_a_step_and_count_as_one_row(project, shuffle):
    rewriting = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}")
    rows = [
        chat(*[user("q"), assistant(letter)] * turns) for letter, turns in zip("ABCDE", (3, 1, 2, 4, 1), strict=True)
    ]
    write_rows(project.with_tokenizer(rewriting).folder / "more.jsonl", rows[3:])
    sources = [{"path": "rows.jsonl", "weight": 3}, {"path": "more.jsonl", "weight": 2}]
    plan = load_plan(
        project.spec(rows[:3], {"path": None, "sources": sources, "shuffle": shuffle}, train={"batch_size": 2})
    )
    data, _ = open_data(plan, prepare_data(plan, project.folder, project.folder).data, project.folder)
    order = Order(plan, data)
    steps = [map(data.example, order.examples_at(order.step_at(cursor))) for cursor in (0, 2, 4)]
    answers = [[project.tokenizer.decode(each.input_ids[-3]) for each in step] for step in steps]
    assert order.total_steps() == 3 and [len(set(step)) for step in answers] == [2, 2, 1]
    assert sorted(letter for step in answers for letter in step) == list("AAABCCDDDDE")
    assert plan.tokenizer.templates[0].probe.rewrites_history
    assert not load_plan(project.with_tokenizer().spec()).tokenizer.templates[0].probe.rewrites_history
