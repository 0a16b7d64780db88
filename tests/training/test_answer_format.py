import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tuning import make_prompt
from training.data.answer_format import infer_answer_format, normalize_answers
from training.records import Record, Response
from training.run.checkpoints import History
from training.run.early_stopping import EarlyStopping

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab ,:"\\', max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("xyz"), values),
    max_leaves=6,
)


def make_records(answers):
    return [Record(make_prompt(f"Item {index}"), [Response(answer)]) for index, answer in enumerate(answers)]


def test_a_closed_set_of_answers_gives_labels():
    records = make_records(["refund", "lost card\n", "other"] * 4)
    records.append(Record(make_prompt("Hi"), [Response("A rejected answer is no label.", 1), Response("other")]))
    assert infer_answer_format(records) == {"labels": ["lost card", "other", "refund"]}


@pytest.mark.parametrize(
    "answers",
    [
        ["yes", "no"] * 3,
        ["Ahoy!"] * 20,
        ["yes", "no"] * 10 + ["maybe", "never"],
        [str(first + second) for first in range(8) for second in range(8)],
        ["yes", "no"] * 20 + ["It depends on the account, so please tell me which one you mean."],
        ['{"a": 1}'] * 20 + ["Sorry, I cannot help with that."],
    ],
)
def test_few_or_open_answers_are_free_text(answers):
    assert infer_answer_format(make_records(answers)) == {}


def test_json_answers_give_a_schema_in_their_order_of_keys():
    values = [{"name": f"n{index}", "size": ["small", "large"][index % 2], "tags": [index]} for index in range(10)]
    values += [{"name": name, "note": None, "size": "small", "tags": []} for name in "ab"]
    schema = infer_answer_format(make_records(json.dumps(value, indent=2) for value in values))["schema"]
    assert list(schema["properties"].items()) == [
        ("name", {"type": "string"}),
        ("note", {"type": "null"}),
        ("size", {"type": "string", "enum": ["large", "small"]}),
        ("tags", {"type": "array", "items": {"type": "number"}}),
    ]
    assert schema["required"] == ["name", "size", "tags"]


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.sampled_from("xyz"), JSON_VALUES), min_size=1, max_size=4), st.booleans())
def test_the_schema_accepts_every_answer_and_training_spells_it_as_decoding_does(values, is_compact):
    style = {"separators": (",", ":")} if is_compact else {"indent": 2}
    records = make_records([json.dumps(value, **style) for value in values] * 8)
    answer_format = infer_answer_format(records)
    separators = (",", ":") if answer_format["compact"] else (", ", ": ")
    for value, record in zip(values, records, strict=False):
        jsonschema.validate(value, answer_format["schema"])
        assert normalize_answers(record, answer_format).responses[0].text == json.dumps(value, separators=separators)


class StepCounter:
    """Stands in for the optimizer. Its weights are the number of the last step."""

    weights = snapshot = 0

    def save_snapshot(self):
        self.snapshot = self.weights

    def move_toward_snapshot(self, fraction):
        self.weights += fraction * (self.snapshot - self.weights)


@pytest.mark.parametrize(
    ("accuracies", "last_epoch", "kept_epoch"),
    [
        ([0.5, 0.8, 0.78, 0.79, 0.77], 5, 5),
        ([0.5, 0.8, 0.7, 0.6, 0.9], 4, 2),
        ([0.5, 0.8, 0.7, 0.8, 0.7], 5, 4),
        ([0.9, 1, 1, 1, 1], 3, 3),
    ],
)
def test_early_stopping_keeps_the_last_epoch_that_is_not_clearly_worse(accuracies, last_epoch, kept_epoch):
    optimizer, history = StepCounter(), History()

    def measure_accuracy():
        yield from ()
        return accuracies[optimizer.weights // 2 - 1]

    monitor = EarlyStopping(measure_accuracy, 100, optimizer, history, steps_per_epoch=2, total_steps=10)
    list(monitor.start())
    step = 0
    while step < 10 and not history.stopped_early:
        optimizer.weights = step = step + 1
        list(monitor.check(step))
    assert (step, optimizer.weights) == (2 * last_epoch, 2 * kept_epoch)
