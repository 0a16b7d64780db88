from training import samples, verdict
from training.records import Record, Response


def make_record(number, answer):
    return Record([{"role": "user", "content": f"Ticket {number}"}], [Response(answer)])


def test_held_out_answers_are_checked_and_training_prompts_are_marked_and_not_scored():
    held_out = [make_record(number, "billing") for number in range(10)]
    records = samples.select_sample_records(held_out, [make_record(number, "billing") for number in range(10, 40)])
    prompts = list(map(samples.format_sample_prompt, records))
    answers = samples.pair_answers(dict.fromkeys(prompts, "sales"), dict.fromkeys(prompts, "Billing."), held_out)
    assert [pair.trained_on for pair in answers] == [False] * 10 + [True] * 6
    result = verdict.compare({"loss": [2.0] * 10}, {"loss": [1.0] * 10}, answers)
    assert (result["label"], result["prompts"]) == ("Better: correct answers", 10)


def test_prose_is_not_checked_against_its_one_expected_wording():
    held_out = [make_record(1, "I am sorry to hear that, and I will look into it today.")]
    [pair] = samples.pair_answers({"Ticket 1": "a"}, {"Ticket 1": "b"}, held_out)
    assert (pair.after_correct, pair.trained_on) == (None, False)
