import io
import json

import pytest
from django.core.management import CommandError, call_command

from tests.support.datasets import make_ranking, write
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.datasets.models import Block, Version

PAIRS = [{"prompt": f"Q{number}", "chosen": "Ja, gewiß", "rejected": "No"} for number in range(40)]


def run_export(*arguments):
    output, notes = io.StringIO(), io.StringIO()
    call_command("dataset", "export", *arguments, stdout=output, stderr=notes)
    return output.getvalue(), notes.getvalue()


def test_import_reports_and_export_gives_every_split(command, tmp_path):
    result = command("dataset", "import", "d", write(tmp_path / "a.jsonl", [*PAIRS, {"prompt": "Q"}]))
    assert (result["kind"], result["records"], result["pairs"]) == ("preferences", 40, 40)
    assert result["skipped"] == [{"row": 41, "reason": "chosen is missing"}]
    rows = [json.loads(line) for line in run_export("d", "--format", "trl")[0].splitlines()]
    assert rows == command("dataset", "export", "d@1", "--format", "trl")
    assert [row["chosen"] for row in rows] == [[{"role": "assistant", "content": "Ja, gewiß"}]] * 40
    train, held_out = (command("dataset", "export", "d", "--split", split) for split in ("train", "held_out"))
    assert (len(train), len(held_out)) == (40 - result["held_out"], result["held_out"])
    assert [(entry["name"], entry["version"]) for entry in command("dataset", "list")] == [("d", 1)]


@pytest.mark.parametrize("format", ["trl", "openai", "sharegpt", "alpaca", "csv", "rankings"])
def test_an_export_imports_to_the_same_hash(command, tmp_path, format):
    first = command("dataset", "import", "d", write(tmp_path / "a.jsonl", PAIRS))
    again = command("dataset", "import", "e", write(tmp_path / "export", run_export("d", "--format", format)[0]))
    assert again["content_hash"] == first["content_hash"]


def test_a_file_that_breaks_late_imports_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "BLOCK_BYTES", 1000)
    for content, message in (json.dumps(PAIRS * 10)[:-5], "not valid JSON"), ([{"prompt": ""}], "Row 1: prompt is"):
        with pytest.raises(CommandError, match=message):
            command("dataset", "import", "d", write(tmp_path / "a.json", content))
    with pytest.raises(CommandError, match="No such file"):
        command("dataset", "import", "d", "absent/a.jsonl")
    assert not Version.objects.exists()


def test_records_that_a_format_cannot_hold_are_counted(db):
    versions.freeze("d", [make_ranking("Q", "A", "B"), make_ranking("R", "A")])
    output, notes = run_export("d")
    assert (len(output.splitlines()), notes.startswith("1 record gave no such row")) == (1, True)
    assert len(run_export("d", "--rows", "best")[0].splitlines()) == 2
    with pytest.raises(CommandError, match="Choose pairs"):
        run_export("d", "--rows", "text")


def test_the_card_states_sources_and_labels_as_text(command, tmp_path):
    command("dataset", "import", "d", write(tmp_path / "<b>[x].jsonl", PAIRS), "--labels", "model")
    card = command("dataset", "card", "d")["card"]
    assert "| Labels | Model-labelled |" in card
    assert r"- \<b\>\[x\].jsonl, read as TRL preferences" in card
    assert "| Pairs of unequal length won by the longer response | 100% |" in card


def test_a_version_that_a_model_was_trained_on_stays(command):
    used, _ = versions.freeze("d", [make_ranking("Q", "A")]), versions.freeze("d", [make_ranking("R", "A")])
    catalog.register("tuned", "endpoint", location="http://127.0.0.1:1/v1", versions=[used])
    with pytest.raises(CommandError, match=r"d@1 cannot be deleted: .*tuned"):
        command("dataset", "delete", "d@1")
    command("dataset", "delete", "d@2")
    assert versions.find("d") == used
    assert {block.version for block in Block.objects.all()} == {used}
