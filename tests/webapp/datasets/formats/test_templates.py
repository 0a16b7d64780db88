import pytest

from inference.errors import Refused
from tests.support.datasets import read
from webapp.datasets.formats.templates import TEMPLATES

ENTITIES = "Ada Lovelace (PER)\nLondon (LOC)"


@pytest.mark.parametrize(
    ("template", "row", "options", "given", "answer"),
    [
        ("translation", {"source": "Yes", "target": "Ja"}, {"target_language": "de"}, "German", "Ja"),
        ("translation", {"translation": {"de": "Ja", "en": "Yes"}}, {"target_language": "de"}, "Yes", "Ja"),
        ("translation", {"English": "Yes", "French": "Oui"}, {}, "French", "Oui"),
        (
            "question-answering",
            {"question": "Who?", "context": "Ada.", "answers": {"text": ["Ada"]}},
            {},
            "Ada.",
            "Ada",
        ),
        (
            "question-answering",
            {"paragraphs": [{"context": "Ada.", "qas": [{"question": "When?", "answers": []}]}]},
            {},
            "When?",
            "The passage does not say.",
        ),
        ("summarizing", {"article": "Long", "highlights": "Short"}, {}, "Long", "Short"),
        ("summarizing", {"a": "Long", "b": "Short"}, {"mapping": {"text": "a", "summary": "b"}}, "Long", "Short"),
        ("sentiment", {"review": "Fine", "label": 1}, {"label_names": ["negative", "positive"]}, "Fine", "positive"),
        (
            "entities",
            {"tokens": ["Ada", "Lovelace", "in", "London"], "ner_tags": ["B-PER", "I-PER", "O", "B-LOC"]},
            {},
            "Ada Lovelace in London",
            ENTITIES,
        ),
        (
            "entities",
            {"text": "Ada Lovelace in London", "entities": [[0, 12, "PER"], [16, 22, "LOC"]]},
            {},
            "Ada",
            ENTITIES,
        ),
        ("grammar", {"sentence": "He go {x}", "corrections": ["He goes {x}"]}, {}, "He go {x}", "He goes {x}"),
    ],
)
@pytest.mark.parametrize("style", ["instruction", "chat"])
def test_a_task_row_becomes_a_record(tmp_path, template, row, options, given, answer, style):
    [record], _ = read(tmp_path / "a.jsonl", [row], template=template, style=style, **options)
    assert given in "\n".join(turn["content"] for turn in record.context)
    assert record.context[-1]["role"] == "user"
    assert (len(record.context) > 1) == (style == "chat")
    assert [response.text for response in record.responses] == [answer]


def test_rows_get_every_phrasing_and_keep_their_text_in_the_first_user_turn(tmp_path):
    rows = [{"text": f"Text {number}", "summary": "Short"} for number in range(60)]
    records, _ = read(tmp_path / "a.jsonl", rows, template="summarizing", style="chat")
    assert [record.prompt for record in records] == [row["text"] for row in rows]
    assert {turn["content"] for record in records for turn in record.context} >= set(TEMPLATES["summarizing"].phrasings)


def test_what_a_table_does_not_say_is_not_guessed(tmp_path):
    with pytest.raises(Refused, match="label names"):
        read(tmp_path / "a.csv", "text,label\nFine,1\n", template="sentiment")
    with pytest.raises(Refused, match="target language"):
        read(tmp_path / "a.csv", "source,target\nYes,Ja\n", template="translation")
