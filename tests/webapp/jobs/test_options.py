"""One schema gives a job's command, form and API body, and they agree."""

from argparse import ArgumentParser
from typing import Literal

import pytest
from pydantic import ValidationError

from inference.errors import Refused
from webapp.jobs.arguments import add_option_arguments
from webapp.jobs.forms import JobForm
from webapp.jobs.options import JobOptions, define_option


class ExampleOptions(JobOptions):
    model: str = define_option(positional=True, refers_to="model", choices=lambda: [("a", "a"), ("b", "b")])
    datasets: list[str] = define_option([], flag="--dataset", aliases=("datasets", "dataset"), refers_to="dataset")
    tuning: Literal["lora", "full"] = define_option("lora", label="Tuning method")
    epochs: float | None = define_option(None, gt=0, le=100, advanced=True, help="100% of the data is one.")
    thinking: bool | None = None
    deduplicate: bool = True
    upload_key: str = define_option("", internal=True)

    @classmethod
    def migrate_stored(cls, params):
        return params | ({"epochs": params["passes"]} if "passes" in params else {})


class ExampleForm(JobForm):
    schema = ExampleOptions


def parse_command(*arguments):
    parser = ArgumentParser()
    add_option_arguments(parser, ExampleOptions)
    assert "100% of" in parser.format_help() and "upload" not in parser.format_help()
    return ExampleOptions.parse(vars(parser.parse_args(arguments)))


def parse_form(**data):
    form = ExampleForm(data)
    assert form.is_valid(), form.errors
    return form.get_options()


def test_the_command_form_and_api_give_equal_options():
    expected = ExampleOptions(model="b", datasets=["x"], tuning="full", epochs=2, thinking=False, deduplicate=False)
    flags = "--dataset x --tuning full --epochs 2 --no-thinking --no-deduplicate"
    assert parse_command("b", *flags.split()) == expected
    assert parse_form(model="b", datasets=" x \r\n\r\n", tuning="full", epochs="2", thinking="False") == expected
    body = {"model": "b", "dataset": "x", "tuning": "full", "epochs": 2, "thinking": False, "deduplicate": False}
    assert ExampleOptions.model_validate(body) == expected


def test_omitted_options_take_their_defaults():
    assert parse_command("a") == parse_form(model="a", deduplicate="on") == ExampleOptions(model="a")


@pytest.mark.parametrize("value", ["0", "101", "nan"])
def test_an_error_names_the_flag(value):
    with pytest.raises(Refused, match="Invalid --epochs"):
        parse_command("a", "--epochs", value)


def test_the_api_refuses_an_unknown_key():
    with pytest.raises(ValidationError, match="epocs"):
        ExampleOptions.model_validate({"model": "a", "epocs": 1})


def test_options_of_an_earlier_release_are_migrated():
    assert ExampleOptions.from_stored({"model": "a", "passes": 3}) == ExampleOptions(model="a", epochs=3)


def test_only_declared_references_are_listed():
    options = ExampleOptions(model="a", datasets=["x", "y"], tuning="lora")
    assert (options.list_references("model"), options.list_references("dataset")) == (["a"], ["x", "y"])


def test_a_form_selects_no_model_by_itself_and_unfolds_an_advanced_error():
    html = str(ExampleForm())
    assert '<option value="" selected>Choose one' in html and "<details>" in html
    assert "<details open>" in str(ExampleForm({"model": "a", "epochs": "200"}))
