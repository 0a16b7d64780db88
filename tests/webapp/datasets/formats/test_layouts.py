"""Reasoning, tool use, unused columns, responses side by side, and the exports of annotation tools."""

import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.datasets import make_assistant_turn, make_ranking, make_user_turn, read, write
from training.records import Record, Response
from webapp.datasets import formats

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
ADD = {"name": "add", "parameters": {"type": "object"}}
SIDES = {"prompt": "Q", "response_1": "A", "response_2": "B"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def get_winners(records):
    return [[record.responses[winner].text for winner, _ in record.pairs()] for record in records]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [make_user_turn("Q"), make_assistant_turn("A") | {"reasoning_content": "Hm"}]},
        {"messages": [make_user_turn("Q"), make_assistant_turn("A") | {"thinking": "Hm"}]},
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}]),
            ]
        },
        {"messages": [make_user_turn("Q"), make_assistant_turn("<think>\nHm\n</think>\n\nA")]},
        {"Question": "Q", "Complex_CoT": "Hm", "Response": "A"},
        {"instruction": "Q", "output": "<think>Hm</think>A"},
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(file, row):
    assert read(file, [row]) == ([Record([make_user_turn("Q")], [Response("A", reasoning="Hm")])], {})


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn(None) | {"tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
                {"role": "tool", "content": {"sum": 1}},
                make_assistant_turn("A"),
            ],
            "tools": [{"type": "function", "function": ADD}],
        },
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn(None) | {"function_call": CALL["function"]},
                {"role": "function", "content": '{"sum": 1}'},
                make_assistant_turn("A"),
            ],
            "functions": [ADD],
        },
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"sum": 1}'},
                {"from": "gpt", "value": "A"},
            ],
            "tools": json.dumps([ADD]),
        },
    ],
)
def test_tool_use_is_read_in_each_spelling(file, row):
    context = [
        make_user_turn("Q"),
        make_assistant_turn("") | {"tool_calls": [CALL]},
        {"role": "tool", "content": '{"sum": 1}'},
    ]
    expected = Record(context, [Response("A")], True, tools=[{"type": "function", "function": ADD}])
    assert read(file, [row]) == ([expected], {})


def test_a_call_with_broken_arguments_is_reported(file):
    rows = [
        {
            "messages": [
                make_user_turn("Q"),
                make_assistant_turn("") | {"tool_calls": [{"name": "add", "arguments": text}]},
            ]
        }
        for text in ("{}", '{"a": ')
    ]
    assert "not a JSON object" in read(file, rows)[1][2]


def test_unused_columns_are_kept_and_named_and_can_be_mapped(command, file):
    row = {"ID": "q7", "exchange": "NYSE", "tools": "saw", "blank": "", "prompt": "Q", "gedanke": "Hm", "response": "A"}
    [record], _ = read(file, [row], mapping={"reasoning": "gedanke"})
    assert record.meta == {"id": "q7", "exchange_column": "NYSE", "tools": "saw"}
    assert record.responses == [Response("A", reasoning="Hm")]
    assert command("dataset", "import", "d", file)["unused_columns"] == ["id", "exchange", "tools", "gedanke"]
    [exported] = command("dataset", "export", "d", "--format", "rankings")
    assert exported["meta"]["gedanke"] == "Hm"


def test_parquets_own_types_are_kept_as_text(tmp_path):
    rows = [
        {"messages": [make_user_turn("Q"), make_assistant_turn("A")], "day": datetime.date(2025, 1, 2), "blob": b"\xff"}
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ([make_ranking("Q", "A", meta={"day": "2025-01-02", "blob": "/w=="})], {})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 1},
        SIDES | {"winner": 2},
        SIDES | {"winner": "Response 2"},
        SIDES | {"preference": "right"},
        SIDES | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
        {"context": "", "prompt": "Q", "response1": "A", "response2": "B", "overall_preference": 2},
        {"history": "Q", "human_ref_A": "A", "human_ref_B": "B", "labels": 0},
        {"question": {"full_text": "Q"}, "answer_0": "A", "answer_1": "B", "score_0": -1, "score_1": 1},
        {"question": "Q", "response_j": "B", "response_k": "A"},
        {"prompt": "Q", "responses": ["A", "B"], "winner": "b"},
    ],
)
def test_public_layouts_keep_their_winner(file, row):
    records, _ = read(file, [row])
    assert (get_winners(records), records[0].prompt) == ([["B"]], "Q")


def test_a_conversation_may_be_a_context_column(file):
    row = {"context": [make_user_turn("Q")], "response1": "A", "response2": "B", "overall_preference": -1}
    assert read(file, [row]) == ([make_ranking("Q", "A", "B")], {})


def test_turns_in_cells_take_the_winners_earlier_turns(tmp_path):
    table = 'prompt,response_a,response_b,winner\n"[""Hi"", ""Q""]","[""Yo"", ""A""]","[""Hey"", ""B""]",model_b\n'
    context = [make_user_turn("Hi"), make_assistant_turn("Hey"), make_user_turn("Q")]
    assert read(tmp_path / "a.csv", table) == ([Record(context, [Response("A", 1), Response("B")])], {})
    [single], _ = read(tmp_path / "a.csv", 'prompt,response\n"[""Hi"", ""Q""]","[""Hey"", ""B""]"\n')
    assert single == Record(context, [Response("B")])
    assert read(tmp_path / "a.csv", 'prompt,response\n"[""b"", ""a""]",sorted\n')[0][0].prompt == '["b", "a"]'


def test_a_preference_in_an_unknown_column_is_asked_for(command, file):
    write(file, [SIDES | {"id": 1, "urteil": 1}, SIDES | {"id": 2, "urteil": 0}])
    with pytest.raises(formats.UnrecognizedFormatError, match="winner=urteil"):
        read(file)
    with pytest.raises(formats.UnrecognizedFormatError, match="holds 0, which may mean"):
        read(file, mapping={"winner": "urteil"})
    assert get_winners(read(file, mapping={"winner": "urteil"}, label_names=["first", "second"])[0]) == [["B"], ["A"]]
    assert "No response is preferred" in command("dataset", "import", "d", file, "--unranked")["warnings"][0]
    assert get_winners(read(file, [SIDES | {"id": 1}, SIDES | {"id": 2}])[0]) == [[], []]


def make_label_studio_task(data, *results):
    annotations = [
        {"completed_by": annotator, "result": [annotation_result]}
        for annotator, annotation_result in enumerate(results)
    ]
    return {"id": 5, "data": data, "annotations": [*annotations, {"was_cancelled": True, "result": list(results)}]}


def make_result(name, **value):
    return {"from_name": name, "value": value}


def make_argilla_record(fields, **questions):
    responses = {
        name: [{"value": v, "user_id": str(n)} for n, v in enumerate(values)] for name, values in questions.items()
    }
    return {"id": "x", "fields": fields, "metadata": {"topic": "law"}, "suggestions": {}, "responses": responses}


ITEMS = [{"id": "x", "body": "A"}, {"id": "y", "body": "B"}]
BY_NAME = ["response_2", "response_1"]


@pytest.mark.parametrize(
    "row",
    [
        make_label_studio_task(SIDES, *(make_result("pick", selected=side) for side in ("right", "left", "right"))),
        make_label_studio_task(SIDES, make_result("best", choices=["Response 2"])),
        make_label_studio_task({"prompt": "Q", "items": ITEMS}, make_result("rank", ranker={"rank": ["y", "x"]})),
        SIDES | {"annotation_id": 1, "annotator": 1, "pick": '[{"selected": "right"}]'},
        make_argilla_record(SIDES, order=[BY_NAME, BY_NAME[::-1], BY_NAME]),
        make_argilla_record({"prompt": "Q", "old": "A", "new": "B"}, order=[["new", "old"]]),
        make_argilla_record(SIDES, rating_1=[1, 2], rating_2=[5, 3]),
        SIDES | {"order.responses": [BY_NAME[::-1], BY_NAME], "order.responses.users": ["u", "v"],
                 "order.responses.status": ["discarded", "submitted"]},
        SIDES | {"order": [{"user_id": "u", "value": {"rank": [2, 1], "value": ["reply-1", "reply-2"]}}],
                 "order-suggestion-metadata": None},
    ],
)  # fmt: skip
def test_the_exports_of_label_studio_and_argilla_keep_their_preferences(tmp_path, row):
    path = write(tmp_path / "export.json", json.dumps([row]))
    records, skipped = read(path)
    assert (get_winners(records), skipped) == ([["B"]], {})
    assert records[0].meta["annotations"]
    assert formats.read(path).shape.labels == "people"


def test_written_answers_labels_and_unannotated_tasks_of_those_tools(file):
    [record], _ = read(file, [make_label_studio_task({"prompt": "Q"}, make_result("answer", text=["In words."]))])
    assert record.responses == [Response("In words.")]
    row = make_argilla_record({"prompt": "Q", "response": "A"}, fine=["no", "yes", "no"])
    [record], _ = read(file, [row], mapping={"label": "fine"})
    assert (record.responses, record.meta["topic"]) == ([Response("A", bad=True)], "law")
    rows = [
        make_label_studio_task(SIDES),
        make_label_studio_task(SIDES),
        make_label_studio_task(SIDES, make_result("pick", selected="left")),
    ]
    assert get_winners(read(file, rows)[0]) == [[], [], ["A"]]
    row = make_label_studio_task({"q": "Q", "one": "A", "two": "B"}, make_result("pick", selected="left"))
    assert get_winners(read(file, [row], mapping={"prompt": "q", "response_a": "one", "response_b": "two"})[0]) == [
        ["A"]
    ]
