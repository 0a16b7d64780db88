"""Preferences that are stated beside responses, and Label Studio's three exports."""

import csv
import io
import json

import pytest

from tests.support.datasets import make_assistant_turn, make_ranking, make_user_turn, read, write
from webapp.datasets import formats

SIDES = {"prompt": "Q", "response_a": "A", "response_b": "B"}
ITEMS = [{"id": name, "body": name.upper()} for name in "abcd"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def get_pairs(record):
    return sorted(record.responses[winner].text + record.responses[loser].text for winner, loser in record.pairs())


@pytest.mark.parametrize(
    ("verdict", "pairs"),
    [
        ("b-is-slightly-better", ["BA"]),
        ("A is much better", ["AB"]),
        ("Strongly prefer Response B", ["BA"]),
        ("A>>B", ["AB"]),
        ("A<B", ["BA"]),
        ("A=B", []),
        ("About the same", []),
    ],
)
def test_a_graded_preference_is_read(file, verdict, pairs):
    [record], _ = read(file, [SIDES | {"preference": verdict}])
    assert get_pairs(record) == pairs


def test_a_verdict_that_is_not_understood_is_never_guessed(file):
    assert "names neither" in read(file, [SIDES | {"preference": text} for text in ("a", "b is worse")])[1][2]
    rows = [SIDES | {"preference": grade} for grade in range(1, 6)]
    with pytest.raises(formats.UnrecognizedFormatError, match="so it is a scale"):
        read(file, rows)
    records, _ = read(file, label_names=["tie", "first", "first", "tie", "second", "second"])
    assert list(map(get_pairs, records)) == [["AB"], ["AB"], [], ["BA"], ["BA"]]


def test_votes_in_an_answer_column_are_not_imported_as_answers(file):
    row = {"prompt": "Q", "model_a": "m", "model_b": "n", "text_model_a": "A text", "text_model_b": "B text"}
    write(file, [row | {"answer": side} for side in ("model_a", "model_b", "tie")])
    with pytest.raises(formats.UnrecognizedFormatError, match=r"response_a=text_model_a .* winner=answer"):
        read(file)
    records, _ = read(file, mapping={"response_a": "text_model_a", "response_b": "text_model_b", "winner": "answer"})
    assert list(map(get_pairs, records)) == [["A textB text"], ["B textA text"], []]
    assert read(file, mapping={"response": "answer"})[0][0].responses[0].text == "model_a"


@pytest.mark.parametrize(
    ("fields", "mapping"),
    [
        ({"rejected_response": "B"}, {}),
        ({"worse": "B"}, {"rejected": "worse"}),
        ({"rejected_messages": [make_user_turn("Q"), make_assistant_turn("B")]}, {}),
    ],
)
def test_a_rejected_answer_beside_a_conversation_makes_a_pair(file, fields, mapping):
    row = {"messages": [make_user_turn("Q"), make_assistant_turn("A")]} | fields
    assert read(file, [row], mapping=mapping) == ([make_ranking("Q", "A", "B")], {})


def test_a_mapping_that_the_format_does_not_read_is_reported(command, file):
    write(file, [{"prompt": "Q", "chosen": "A", "rejected": "B", "best": "a"}])
    assert "winner=best" in command("dataset", "import", "d", file, "--map", "winner=best")["warnings"][0]


def make_task(data, *values, name="pick"):
    results = [
        {"completed_by": index, "result": [{"from_name": name, "value": value}]} for index, value in enumerate(values)
    ]
    return {"id": 1, "data": data, "annotations": results}


def write_flat_export(directory, suffix, tasks):
    """Write one row for each annotation, as JSON-MIN or as CSV. `tasks` has (fields, cells of the question `pick`)."""
    rows = [
        fields | {"id": task_id, "pick": cell, "annotator": index, "annotation_id": 10 * task_id + index}
        for task_id, (fields, cells) in enumerate(tasks)
        for index, cell in enumerate(cells)
    ]
    if suffix == "json":
        return write(directory / "export.json", json.dumps(rows))
    writer = csv.DictWriter(buffer := io.StringIO(), sorted(rows[0]))
    writer.writeheader()
    writer.writerows(
        {key: json.dumps(cell) if isinstance(cell, list) else cell for key, cell in row.items()} for row in rows
    )
    return write(directory / "export.csv", buffer.getvalue())


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_the_rows_of_one_label_studio_task_make_one_record(tmp_path, suffix):
    pairwise = [[{"selected": side}] for side in ("left", "left", "right")]
    tasks = [(SIDES, pairwise), (SIDES, ["Response B", "Response A", "Response B"]), (SIDES, ["Response B"])]
    records, skipped = read(write_flat_export(tmp_path, suffix, tasks))
    assert (list(map(get_pairs, records)), skipped) == ([["AB"], ["BA"], ["BA"]], {})
    assert [entry["value"] for entry in records[0].meta["annotations"]] == ["left", "left", "right"]


def test_label_studios_formula_guard_is_removed(tmp_path):
    fields = {"prompt": "'=1+1", "response_a": "'- 2", "response_b": "'tis 3"}
    [record], _ = read(write_flat_export(tmp_path, "csv", [(fields, ["Response A"])]))
    assert (record.prompt, get_pairs(record)) == ("=1+1", ["- 2'tis 3"])


def test_a_rewrite_replaces_the_field_of_its_name_and_a_draft_is_not_imported(file):
    data = {"prompt": "Q", "response": "The draft"}
    rewritten = make_task(data, {"text": ["The rewrite"]}, name="response")
    rated = make_task(data, {"choices": ["Good"]}, name="response")
    records, skipped = read(file, [rewritten, rated, make_task(data)])
    assert [record.responses[0].text for record in records] == ["The rewrite", "The draft"]
    assert records[0].meta["response_draft"] == "The draft" and "unreviewed draft" in skipped[3]


def test_a_rankers_buckets_give_a_ranking(file):
    def read_pairs(buckets, **options):
        [record], _ = read(file, [make_task({"prompt": "Q", "items": ITEMS}, {"ranker": buckets})], **options)
        return get_pairs(record)

    assert read_pairs({"biased": ["a", "d"], "_": [], "relevant": ["c", "b"]}) == ["BA", "BD", "CA", "CB", "CD"]
    assert read_pairs({"_": ["a", "b", "d"], "picks": ["c"]}) == ["CA", "CB", "CD"]
    colours = {"red": ["a"], "green": ["b"], "amber": ["c"]}
    with pytest.raises(formats.UnrecognizedFormatError, match="red,green,amber, and their order is not known"):
        read_pairs(colours)
    assert read_pairs(colours, label_names=["green", "amber", "red"]) == ["BA", "BC", "CA"]
