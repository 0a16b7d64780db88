"""Loss masks, tool calls, typed parts, unused keys and rendered templates inside messages."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.datasets import make_assistant_turn, make_ranking, make_system_turn, make_user_turn, read, write
from tests.support.templates import make_family_tokenizer, make_tool, make_tool_call
from training.records import Record, Response

QUESTION, ANSWER = make_user_turn("Q"), make_assistant_turn("A")
CALL = make_tool_call("ferry", pier="North")
RESULT = {"role": "tool", "content": "09:40"}
RENDERED_FAMILIES = [
    *("qwen3", "qwen3_5_nothink", "phi4", "phi3", "tinyllama", "llama3_1", "gemma3", "gemma4_v10", "mistral"),
    *("mistral_large_4", "glm4moe", "deepseek_r1_distill_v2", "cohere", "gptoss"),
]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def make_conversation(*turn_fields):
    turns = [[QUESTION, make_assistant_turn(f"A{index}") | fields] for index, fields in enumerate(turn_fields)]
    return {"messages": [turn for exchange in turns for turn in exchange]}


def get_trained_texts(record):
    return [record.context[index]["content"] for index in record.trained_turns] + [record.responses[0].text]


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("weight", 1, 0),
        ("loss", True, False),
        ("train", "true", "false"),
        ("training", None, False),
        ("loss_mask", 1, 0),
        ("loss_weight", 0.5, 0.0),
        ("masked", False, True),
    ],
)
def test_each_turn_keeps_its_loss_mask(file, key, on, off):
    masks = [on, off, on], [off, on], [on, on, off], [off, off]
    records, skipped = read(file, [make_conversation(*({key: value} for value in mask)) for mask in masks])
    assert list(map(get_trained_texts, records)) == [["A0", "A2"], ["A1"], ["A0", "A1"]]
    assert skipped == {4: "every assistant turn is masked from the loss"}


def test_loss_masks_beside_a_completion_are_kept(file):
    prompt = [*make_conversation({"loss": True}, {})["messages"], QUESTION]
    rows = [{"prompt": prompt, "completion": [ANSWER]}, {"prompt": [QUESTION], "completion": [ANSWER | {"loss": 0}]}]
    [record], skipped = read(file, rows)
    assert (get_trained_texts(record), list(skipped)) == (["A0", "A"], [2])


@pytest.mark.parametrize("format", ["trl", "openai", "sharegpt", "alpaca", "csv", "rankings"])
def test_every_export_trains_the_same_turns(command, file, format):
    write(file, [make_conversation({}, {"weight": 0}, {}), make_conversation({}, {})])
    command("dataset", "import", "d", file)
    records, _ = read(file, command("dataset", "export", "d", "--format", format))
    assert [text for record in records for text in get_trained_texts(record)] == ["A0", "A2", "A0", "A1"]


def test_turns_after_the_last_answer_are_kept_and_reported(command, file):
    write(file, [{"messages": [QUESTION, ANSWER]}] * 2 + [{"messages": [QUESTION, ANSWER, make_user_turn("Bye")]}])
    [warning] = command("dataset", "import", "d", file)["warnings"]
    assert "1 conversation" in warning and "row 3" in warning
    assert read(file)[0][2].meta == {"trailing_turns": [make_user_turn("Bye")]}


def make_part(kind, value):
    return {"type": kind, "value": value}


@pytest.mark.parametrize(
    "turns",
    [
        [make_assistant_turn("") | {"tool_calls": [{"name": "ferry", key: {"pier": "North"}}]}, RESULT]
        for key in ("arguments", "args", "parameters", "input")
    ]
    + [
        [{"role": "tool_call", "content": json.dumps(CALL["function"])}, {"role": "tool_response", "content": "09:40"}],
        [
            make_assistant_turn([make_part("tool_call", json.dumps(CALL["function"]))]),
            {"role": "tool", "content": [make_part("text", "09:40")]},
        ],
        [
            make_assistant_turn([{"type": "tool_use", "name": "ferry", "input": {"pier": "North"}}]),
            make_user_turn([{"type": "tool_result", "content": "09:40"}]),
        ],
    ],
)
def test_a_call_keeps_its_arguments_in_each_spelling(file, turns):
    context = [QUESTION, make_assistant_turn("") | {"tool_calls": [CALL]}, RESULT]
    assert read(file, [{"messages": [QUESTION, *turns, ANSWER]}]) == ([Record(context, [Response("A")], True)], {})


def test_calls_in_a_row_are_one_turn_and_unknown_arguments_are_not_dropped(file):
    call_turn = {"role": "tool_call", "content": json.dumps(CALL["function"])}
    unknown = make_assistant_turn("") | {"tool_calls": [{"name": "ferry", "kwargs": {"pier": "North"}}]}
    [record], skipped = read(file, [{"messages": [QUESTION, ANSWER, call_turn, call_turn]}, [QUESTION, unknown]])
    assert record.responses == [Response("A", tool_calls=[CALL, CALL])]
    assert "if kwargs holds them" in skipped[2]


def test_typed_parts_and_pairs_of_conversations_are_read(file):
    question = make_user_turn([make_part("text", "Q")])
    row = {
        "chosen_messages": [question, make_assistant_turn([make_part("reasoning", "Hm"), make_part("text", "A")])],
        "rejected_messages": [question, make_assistant_turn([make_part("text", "B")])],
    }
    picture = row | {"chosen_messages": [make_user_turn([make_part("image_url", "a.png")]), ANSWER]}
    records, skipped = read(file, [row, picture])
    assert records == [Record([QUESTION], [Response("A", reasoning="Hm"), Response("B", 1)])]
    assert "content other than text" in skipped[2]


def test_arrows_padding_is_removed(tmp_path):
    tools = [make_tool("ferry", pier={"type": "string"}), make_tool("locker", number={"type": "integer"})]
    calls = [CALL, make_tool_call("locker", number=7)]
    rows = [
        {"messages": [QUESTION, make_assistant_turn("") | {"tool_calls": [call]}], "tools": [tool]}
        for tool, call in zip(tools, calls, strict=True)
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    expected = read(tmp_path / "plain.jsonl", rows)
    assert read(tmp_path / "a.parquet") == read(tmp_path / "padded.jsonl", table.to_pylist()) == expected


def test_unused_keys_in_messages_calls_and_parts_are_reported_and_kept(command, file):
    question = make_user_turn([{"type": "text", "text": "Q", "cache": "yes"}]) | {"name": "ann", "mood": None}
    write(file, [{"messages": [question, ANSWER | {"grade": 2, "tool_calls": [CALL | {"index": 0}]}]}])
    unused = ["messages.name", "messages.content.cache", "messages.grade", "messages.tool_calls.index"]
    assert command("dataset", "import", "d", file)["unused_columns"] == unused
    assert read(file)[0][0].meta["messages.grade"] == [2]


@pytest.mark.parametrize("family", RENDERED_FAMILIES)
def test_a_rendered_template_is_read_back_into_turns(file, family):
    def render(messages, **options):
        return make_family_tokenizer(family).apply_chat_template(messages, tokenize=False, **options)

    context = [make_user_turn("Hi"), make_assistant_turn("Hello"), QUESTION]
    prompt = render(context, add_generation_prompt=True)
    chosen, rejected = (render([*context, make_assistant_turn(text)]) for text in "AB")
    pair = Record(context, [Response("A"), Response("B", 1)])
    assert read(file, [{"text": chosen}]) == ([Record(context, [Response("A")], True)], {})
    assert read(file, [{"prompt": prompt}]) == ([Record(context)], {})
    assert read(file, [{"chosen": chosen, "rejected": rejected}]) == ([pair], {})
    ending = chosen.rpartition("A")[2] if family != "cohere" else "<|END_OF_TURN_TOKEN|>"
    assert read(file, [{"prompt": prompt, "chosen": "A" + ending, "rejected": "B"}]) == ([pair], {})


def test_rendered_system_prompts_reasoning_and_calls_are_read_and_a_mention_stays_text(file):
    calling = make_assistant_turn("") | {"tool_calls": [CALL]}
    messages = [make_system_turn("S"), QUESTION, calling, RESULT, ANSWER | {"reasoning_content": "Hm"}]
    text = make_family_tokenizer("qwen3").apply_chat_template(messages, tokenize=False)
    llama_2 = "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s>"
    records, skipped = read(file, [{"text": text}, {"text": llama_2}, {"text": "<|user|>Q<|assistant|><|odd|>A"}])
    assert records == [
        Record(messages[:-1], [Response("A", reasoning="Hm")], True),
        Record(messages[:2], [Response("A")]),
    ]
    assert "'<|odd|>' cannot be read" in skipped[3]
    mention = "What does <|im_start|>user mean?"
    assert read(file, [{"prompt": mention, "response": "A"}])[0] == [make_ranking(mention, "A")]
