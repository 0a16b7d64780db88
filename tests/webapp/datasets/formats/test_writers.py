import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import make_assistant_turn, make_ranking, make_system_turn, make_user_turn, read
from training.records import Record, Response
from webapp.datasets.formats import shapes, spreadsheet
from webapp.datasets.formats.base import BadRowError, ImportOptions
from webapp.datasets.formats.writers import Export

AWKWARD = [
    "=1+1",
    "'=1",
    "-2",
    " @x",
    "\t+",
    "NA",
    "007",
    'a"b',
    "a,b;c\td",
    "a\r\nb",
    " x ",
    "[1]",
    "prompt",
    "\u2028x",
]
TEXT = (st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))).filter(
    str.strip
)


@st.composite
def draw_context(draw):
    turns = [make_system_turn(draw(TEXT))] * draw(st.booleans())
    for _ in range(draw(st.integers(0, 2))):
        turns += [make_user_turn(draw(TEXT)), make_assistant_turn(draw(TEXT))]
    return [*turns, make_user_turn(draw(TEXT))]


@st.composite
def draw_ranking(draw):
    texts = draw(st.lists(TEXT, min_size=2, max_size=4, unique=True))
    flags = st.tuples(st.integers(0, 3), st.booleans(), st.sampled_from(["", "model"]), st.booleans())
    meta = {"task": 7, "rankings": [{"annotator": "person-1", "ranks": [None, 0], "comment": draw(TEXT)}]}
    preferred = draw(st.sampled_from([None, [], [(1, 0)]]))
    responses = [Response(text, *draw(flags)) for text in texts]
    return Record(draw(draw_context()), responses, draw(st.booleans()), preferred, draw(st.sampled_from([{}, meta])))


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")

    def export_and_import(records, format, rows):
        content = b"".join(Export(records, format, rows).iter_lines())
        return read(directory / ("a.csv" if format == "csv" else "a.jsonl"), content) if content else ([], {})

    return export_and_import


@given(st.lists(draw_ranking(), min_size=1, max_size=3))
def test_the_rankings_format_loses_nothing(round_trip, records):
    assert round_trip(records, "rankings", "pairs") == (records, {})


@given(st.lists(draw_ranking(), min_size=1, max_size=3))
def test_pairs_survive_every_format(round_trip, records):
    expected = [
        Record(record.context, [Response(record.responses[i].text, rank) for rank, i in enumerate(pair)])
        for record in records
        for pair in record.pairs()
    ]
    for format in "trl", "openai", "sharegpt", "alpaca", "csv":
        assert round_trip(records, format, "pairs") == (expected, {})


@given(st.lists(st.tuples(draw_context(), TEXT, st.booleans()), min_size=1, max_size=3))
def test_instructions_labels_prompts_and_text_survive(round_trip, rows):
    answered = [Record(context, [Response(text)], flag and len(context) > 2) for context, text, flag in rows]
    labelled = [Record(context, [Response(text, bad=flag)]) for context, text, flag in rows]
    prompts = [Record(context) for context, *_ in rows]
    texts = [Record([], [Response(text)]) for _, text, _ in rows]
    for format in "openai", "sharegpt", "alpaca", "csv":
        assert round_trip(answered, format, "best") == (answered, {})
    for format in "openai", "sharegpt":
        assert round_trip(prompts, format, "prompts") == (prompts, {})
    assert round_trip(labelled, "sharegpt", "unpaired") == (labelled, {})
    records, _ = round_trip(answered, "trl", "best")
    assert len(records) == sum(len(record.trained_turns) + 1 for record in answered)
    assert (records[-1].context, records[-1].responses) == (answered[-1].context, answered[-1].responses)
    for format in "trl", "alpaca", "csv":
        assert round_trip(labelled, format, "unpaired") == (labelled, {})
        assert round_trip(prompts, format, "prompts") == (prompts, {})
        assert round_trip(texts, format, "text") == (texts, {})


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}


def make_call(id, **arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}, "id": id}


REASONED = [
    make_user_turn("Hi"),
    make_assistant_turn("Hello") | {"reasoning_content": "Greet."},
    make_user_turn("Oslo?"),
]
CALLED = [*REASONED, make_assistant_turn("") | {"tool_calls": [make_call("a", city="Oslo"), make_call("b")]}]
CALLED += [{"role": "tool", "content": text, "tool_call_id": id} for id, text in (("a", "3 C"), ("b", ""))]


@pytest.mark.parametrize("format", ["trl", "openai", "sharegpt", "alpaca", "csv", "rankings"])
def test_reasoning_and_tool_use_survive_or_the_record_is_said_to_be_left_out(round_trip, format):
    cold, asks = Response("Cold.", reasoning="=3 is low"), Response("", 1, tool_calls=[make_call("c", city="Bergen")])
    pairs = [Record(REASONED, [cold, Response("Warm.", 1)]), Record(CALLED, [cold, asks], tools=[WEATHER])]
    answers = [replace(pairs[0], responses=[cold]), replace(pairs[1], responses=[replace(asks, rank=0, text="Wait.")])]
    for records, rows in (pairs, "pairs"), (answers, "best"):
        read_again, skipped = round_trip(records, format, rows)
        expected = records[:1] if format == "alpaca" else records
        assert ([replace(record, endorses_context=False) for record in read_again], skipped) == (expected, {})
        export = Export(records, format, rows)
        assert len(list(export.iter_rows())) + export.omitted.total() == 2


def test_openai_gets_call_ids_and_arguments_as_text():
    bare = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    context = [make_user_turn("Q"), make_assistant_turn("") | {"tool_calls": [bare]}, {"role": "tool", "content": "3"}]
    [row] = Export([Record(context, [Response("A")])], "openai", "best").iter_rows()
    [written] = row["messages"][1]["tool_calls"]
    assert written["function"]["arguments"] == '{"city":"Oslo"}'
    assert written["id"] == row["messages"][2]["tool_call_id"]


def test_no_cell_runs_as_a_formula():
    starts = ["=SUM(A1)", "+1", "-1", "@cmd", "\t=1", "\r=1", "  =1", "＝1"]
    content = b"".join(Export([make_ranking(text, text) for text in starts], "csv", "best").iter_lines()).decode()
    rows = list(csv.DictReader(io.StringIO(content, newline="")))
    assert [(row["prompt"], row["response"]) for row in rows] == [("'" + text,) * 2 for text in starts]
    assert spreadsheet.escape("'tis 2-1") == "'tis 2-1"


def test_the_best_responses_are_neither_bad_nor_cut_off():
    good = make_ranking("Q", "best", "worse")
    unfit = [
        replace(good, responses=[Response("x", **fields), Response("y", 1)])
        for fields in ({"bad": True}, {"complete": False})
    ]
    export = Export([good, *unfit], "alpaca", "best")
    assert [row["output"] for row in export.iter_rows()] == ["best"]
    assert export.omitted.total() == 2


ANY = st.recursive(
    st.sampled_from(
        [None, True, 0, 1, -1, 2.5, "", "A", "B c", "[1]", "user", "assistant", "tie", "Major", make_user_turn("Q")]
    )
    | st.sampled_from([make_assistant_turn("A"), "\n\nHuman: Q\n\nAssistant: A"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "rank", "replies", "messages", "ranks"]), inner)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("shape", shapes.SHAPES, ids=lambda shape: shape.name)
@given(st.lists(ANY, min_size=8, max_size=8))
def test_a_row_of_any_values_gives_records_or_a_reason(shape, values):
    names = [group[0] for group in shape.needs] + ["response_1", "response_2", "history", "system", "preferred"]
    row = dict(zip(names, values, strict=False))
    shapes.detect_shape([row])
    try:
        result = shape.parse(row, ImportOptions()) if shape.grouped else shape.parse(row)
    except BadRowError as problem:
        assert str(problem)
    else:
        assert result
