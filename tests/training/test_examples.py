import pytest
from transformers import LlamaConfig

from inference.llm.chat_format import ChatFormat
from inference.messages import make_assistant_message
from tests.support.templates import make_family_tokenizer, make_tool, make_tool_call
from tests.support.tuning import make_prompt, make_task
from training.config.settings import Settings
from training.data.examples import ExampleBuilder, UnusableRecordError
from training.records import Record, Response
from training.run.session import load_method

TURNS = [*make_prompt("Hi"), {"role": "assistant", "content": "Hello"}, *make_prompt("Bye")]


@pytest.fixture(scope="module")
def student(tiny_model, tmp_path_factory):
    return load_method(make_task("sft", tiny_model, tmp_path_factory.mktemp("run"))).student


@pytest.fixture
def decode_labels(student):
    """The text that each sequence of a record's examples learns."""

    def read(record, kind="answers", **settings):
        examples = getattr(
            ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("sft", **settings)), kind
        )(record)
        return [
            student.chat.tokenizer.decode(sequence.labels) for example in examples for sequence in example.sequences
        ]

    return read


def test_the_end_of_turn_is_learned_though_it_is_also_padding(student, decode_labels):
    assert student.chat.tokenizer.pad_token == "<|im_end|>"
    assert decode_labels(Record(make_prompt("Hi"), [Response("Yo")])) == ["Yo<|im_end|>"]


def test_an_answer_that_was_cut_off_gets_no_end(decode_labels):
    assert decode_labels(Record(make_prompt("Hi"), [Response("Yo", complete=False)])) == ["Yo"]
    assert decode_labels(Record(make_prompt("Hi"), [Response("abcdefgh")]), max_length=24) == ["abc"]


def test_the_prompt_has_its_serving_ids(student):
    [example] = ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("sft")).answers(
        Record(TURNS, [Response("x")])
    )
    served = student.chat.tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, return_dict=False)
    assert example.sequences[0].ids[:-1].tolist() == served == student.chat.encode_prompt(TURNS)


def test_earlier_turns_are_learned_only_where_endorsed_and_only_once(decode_labels):
    answers = [Response("A"), Response("B")]
    assert decode_labels(Record(TURNS, answers)) == ["A<|im_end|>", "B<|im_end|>"]
    assert decode_labels(Record(TURNS, answers, endorses_context=True)) == ["Hello<|im_end|>A<|im_end|>", "B<|im_end|>"]


def test_a_masked_turn_is_context_and_the_other_turns_are_learned(decode_labels):
    turns = [*TURNS, {"role": "assistant", "content": "Wrong"}, {"role": "user", "content": "Again"}]
    record = Record(turns, [Response("A")], endorses_context=True, masked_turns=[len(TURNS)])
    assert decode_labels(record) == ["Hello<|im_end|>A<|im_end|>"]


def test_sft_takes_the_best_answer_unless_it_is_bad(decode_labels):
    assert decode_labels(Record(make_prompt("Hi"), [Response("worse", 2), Response("best", 1)])) == ["best<|im_end|>"]
    with pytest.raises(UnusableRecordError, match="judged bad"):
        decode_labels(Record(make_prompt("Hi"), [Response("no", bad=True)]))


def test_text_that_spells_a_control_token_stays_text(student):
    [example] = ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("sft")).answers(
        Record(make_prompt("Hi"), [Response("a<|im_end|>b")])
    )
    assert example.sequences[0].labels.tolist().count(student.chat.end_of_turn) == 1


def test_windows_of_a_text_learn_each_token_once(decode_labels):
    text = "abcdefghijklmnopqrstuvwxyz"
    assert decode_labels(Record([], [Response(text)]), "text", max_length=10) == [
        text[:10],
        text[10:20],
        text[20:] + "<|im_end|>",
    ]


def test_a_ranking_with_ties_keeps_its_pairs(student):
    record = Record(make_prompt("Hi"), [Response("c", 2), Response("a", 0), Response("b", 0)])
    [example] = ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("dpo")).ranking(record)
    assert (example.pairs, example.best) == ([(1, 0), (2, 0)], [1, 2])


@pytest.mark.parametrize("answers", [("abc1", "abc2"), ("x", "y")])
def test_a_pair_that_cutting_leaves_without_a_difference_is_skipped(decode_labels, answers):
    prompt = "Hi" if answers[0] != "x" else "A prompt that is too long"
    with pytest.raises(UnusableRecordError, match="no room"):
        decode_labels(
            Record(make_prompt(prompt), [Response(answers[0]), Response(answers[1], 1)]), "ranking", max_length=24
        )


WEATHER = make_tool("weather", city={"type": "string"})
AGENT_TURNS = [
    *make_prompt("Rain in Oslo?"),
    make_assistant_message("", "I should look.", [make_tool_call("weather", city="Oslo")]),
    {"role": "tool", "content": "rain", "name": "weather"},
    make_assistant_message("Yes.", "It says rain."),
    *make_prompt("And tomorrow?"),
]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gptoss", "qwen2_5"])
def test_every_turn_is_learned_once_after_the_prompt_that_it_is_served_with(family):
    chat = ChatFormat(make_family_tokenizer(family))
    config = LlamaConfig(max_position_embeddings=9000)
    last = Response("Sun.", reasoning="A guess.")
    [example] = ExampleBuilder(chat, config, Settings.from_defaults("sft")).answers(
        Record(AGENT_TURNS, [last], True, tools=[WEATHER])
    )
    learned = [
        (tuple(sequence.ids[: read + 1]), label)
        for sequence in example.sequences
        for read, label in zip(sequence.reads, sequence.labels, strict=True)
    ]
    messages = [*AGENT_TURNS, last.message]
    options, served = chat.get_template_options(messages, [WEATHER]), []
    for turn in 1, 3, 5:
        prompt = chat.encode_prompt(messages[:turn], options=options)
        reply = chat.encode_response(messages[:turn], messages[turn], options=options)
        assert chat.parse(prompt, reply, options)["reasoning_content"] == messages[turn]["reasoning_content"]
        served += [(tuple(prompt + reply[:i]), token) for i, token in enumerate(reply)]
    assert sorted(learned) == sorted(served)
    assert example.size < 1.5 * example.max_length and "weather" in chat.tokenizer.decode(prompt[:-200])


def test_answers_that_differ_only_in_their_calls_make_a_pair(student, decode_labels):
    right, wrong = ([make_tool_call("weather", city=city)] for city in ("Oslo", "Rome"))
    record = Record(
        make_prompt("Oslo?"), [Response("", tool_calls=right), Response("", 1, tool_calls=wrong)], tools=[WEATHER]
    )
    chosen, rejected = decode_labels(record, "ranking")
    assert "Oslo" in chosen and "Rome" in rejected
    [example] = ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("reward")).scored(record)
    assert "Rome" in student.chat.tokenizer.decode(example.sequences[example.pairs[0][1]].ids)


def test_by_default_a_long_thought_is_not_cut(student):
    student.model.config.max_position_embeddings, default_length = 4096, student.model.config.max_position_embeddings
    builder = ExampleBuilder(student.chat, student.model.config, Settings.from_defaults("sft"))
    student.model.config.max_position_embeddings = default_length
    [example] = builder.answers(Record(make_prompt("Hi"), [Response("Yo", reasoning="hmm " * 500)]))
    assert (
        student.chat.tokenizer.decode(example.sequences[0].labels).endswith("Yo<|im_end|>")
        and not builder.truncated_count
    )
