"""Tasks that are answered in writing, against a scripted endpoint."""

import gzip
import json

import pytest

from inference.errors import Refused, Unsupported
from tests.support.benchmarks import (
    build_benchmark,
    make_answer_script,
    make_endpoint_model,
    make_judge_script,
    run_benchmark,
    write_jsonl,
    write_table,
)
from tests.support.mock_endpoint import get_last_text, make_error_response
from tests.support.requirements import require_program
from tests.support.rubrics import make_question_script
from training.records import Record, Response

SUMS = [{"question": f"What is {n} times 1000?", "answer": f"Add zeros.\n#### {n},000"} for n in range(1, 8)]
DOUBLE = {
    "prompt": 'def double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(4) == 8\n",
}


def test_gsm8k_accepts_equal_numbers_and_takes_examples_from_the_training_file(mock_endpoint, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", SUMS[:2])
    model = make_endpoint_model(
        mock_endpoint, make_answer_script({"is 1 ": " It is $1000.00\nQuestion: 5", "is 2 ": " #### 2,001"})
    )
    assert run_benchmark(model, "gsm8k", tmp_path)["shots"] == 0
    write_jsonl(tmp_path / "train.jsonl", SUMS[2:])
    result = run_benchmark(model, "gsm8k", tmp_path, chat_template=False)
    assert (result["scores"], result["shots"], result["metrics"]["exact_match,strict-match"]) == ([1, 0], 5, 0)
    assert mock_endpoint.requests[-1]["prompt"].count("Add zeros") == 5
    with pytest.raises(Refused, match="6 examples were asked for, and this task has only 5"):
        build_benchmark(model, "gsm8k", tmp_path, shots=6)


def test_an_item_is_never_its_own_example(mock_endpoint, tmp_path):
    benchmark = build_benchmark(
        make_endpoint_model(mock_endpoint, ""),
        "gsm8k",
        write_jsonl(tmp_path / "test.jsonl", SUMS),
        shots=3,
        chat_template=False,
    )
    assert all(question.expected not in question.requests[0].args[0] for question in benchmark.questions)
    assert "other items" in benchmark.notes[0]


def test_squad_scores_unanswerable_questions_too(mock_endpoint, tmp_path):
    answers_by_question = {"Who?": ["the keeper", "keeper Ann"], "When?": ["at dawn today"], "Why?": [], "How?": []}
    qas = [
        {"question": question, "answers": [{"text": text} for text in texts]}
        for question, texts in answers_by_question.items()
    ]
    article = {"title": "Zoo", "paragraphs": [{"context": "The keeper came at dawn today.", "qas": qas}]}
    (tmp_path / "dev-v2.0.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
    replies = {"Who?": " Keeper.\nmore", "When?": " dawn", "Why?": " Unanswerable.", "How?": " by bus"}
    result = run_benchmark(
        make_endpoint_model(mock_endpoint, make_answer_script(replies)),
        "squadv2",
        tmp_path / "dev-v2.0.json",
        chat_template=False,
    )
    assert result["scores"] == [1, 0.5, 1, 0]
    assert (result["metrics"]["exact_match"], result["metrics"]["answerable_f1"]) == (0.5, 0.75)
    assert mock_endpoint.requests[0]["prompt"].startswith("Title: Zoo\n\nBackground: The keeper")


def test_math_reads_the_gold_answer_from_the_solution(mock_endpoint, tmp_path):
    require_program("bwrap")
    rows = [
        {"problem": f"Halve {n}.", "solution": rf"$\boxed{{\frac{{{n}}}{{2}}}}$", "type": "Algebra"} for n in (1, 3)
    ]
    result = run_benchmark(
        make_endpoint_model(mock_endpoint, "The final answer is $0.5$."),
        "math",
        write_jsonl(tmp_path / "a.jsonl", rows),
    )
    assert (result["scores"], result["shots"]) == ([1, 0], 4)


def test_humaneval_runs_the_tests_and_estimates_pass_at_k(mock_endpoint, tmp_path):
    require_program("bwrap")
    path = tmp_path / "HumanEval.jsonl.gz"
    path.write_bytes(gzip.compress(json.dumps(DOUBLE).encode()))
    rambling = make_endpoint_model(mock_endpoint, "    return x + x\n\nprint(1 / 0)")
    assert run_benchmark(rambling, "humaneval", path, chat_template=False)["score"] == 1
    chatty = make_endpoint_model(
        mock_endpoint, "Sure:\n```python\nimport math\ndef double(x):\n    return 2 * x\n```\nDone."
    )
    assert run_benchmark(chatty, "humaneval", path)["score"] == 1
    replies = iter(["    return 2 * x", "    return x", "    return x", "    return ("])
    result = run_benchmark(make_endpoint_model(mock_endpoint, lambda body: next(replies)), "humaneval", path, samples=4)
    assert result["metrics"] == {"pass@1": 0.25, "pass@4": 1}
    assert mock_endpoint.requests[-1]["temperature"] == 0.8


def test_mbpp_uses_the_test_split_and_its_set_up_code(mock_endpoint, tmp_path):
    require_program("bwrap")
    tests = ["assert box.size == 1", "assert Box", "assert box"]
    rows = [
        {"task_id": n, "text": f"Box {n}.", "test_setup_code": "box = Box()", "test_list": tests} for n in (2, 11, 12)
    ]
    replies = {"Box 11": "class Box:\n  size = 1\n[DONE] (", "Box 12": "class Box:\n  size = 2"}
    result = run_benchmark(
        make_endpoint_model(mock_endpoint, make_answer_script(replies)),
        "mbpp",
        write_jsonl(tmp_path / "mbpp.jsonl", rows),
        chat_template=False,
    )
    assert (result["scores"], result["items"][1]["outcomes"], result["shots"]) == (
        [1, 0],
        ["failed: AssertionError"],
        3,
    )


def test_the_last_exam_leaves_out_images_and_is_marked_by_the_judge(mock_endpoint, tmp_path):
    rows = [
        {
            "question": "Pick.\n\nAnswer Choices:\nA. x\nB. y",
            "image": "",
            "answer": "B",
            "answer_type": "multipleChoice",
        },
        {"question": "Name it.", "image": "", "answer": "zinc", "answer_type": "exactMatch"},
        {"question": "See it.", "image": "data:image/png;base64,AAAA", "answer": "B", "answer_type": "exactMatch"},
    ]
    judge = make_endpoint_model(
        mock_endpoint, make_question_script(lambda _, case: case["Expected answer"] in case["Reply"]), "judge"
    )
    model = make_endpoint_model(mock_endpoint, "Answer: B", reasoning="zinc, perhaps")
    result = run_benchmark(model, "hle", write_jsonl(tmp_path / "hle.jsonl", rows), judge=judge)
    assert result["metrics"] == {"multiple_choice": 1, "short_answer": 0}
    assert result["notes"] == ["Questions with an image were left out."]


def test_a_judge_that_always_picks_the_first_decides_nothing(mock_endpoint, tmp_path):
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Hello?"}])
    model, opponent = (
        make_endpoint_model(mock_endpoint, 'Long", "response_B": "answer'),
        make_endpoint_model(mock_endpoint, "No", "rival"),
    )
    longer = make_judge_script(lambda case: "A" if len(case["response_A"]) > len(case["response_B"]) else "B")
    fair, biased = make_endpoint_model(mock_endpoint, longer, "fair"), make_endpoint_model(mock_endpoint, "A", "biased")
    assert run_benchmark(model, "pairwise", path, judge=fair, opponent=opponent)["score"] == 1
    assert run_benchmark(opponent, "pairwise", path, judge=fair, opponent=model)["score"] == 0
    result = run_benchmark(model, "pairwise", path, judge=biased, opponent=opponent)
    assert (result["score"], result["metrics"]["picked_first_shown"]) == (0.5, 1)
    with pytest.raises(Refused, match="no verdict"):
        run_benchmark(
            model, "pairwise", path, judge=make_endpoint_model(mock_endpoint, "Hard to say", "mute"), opponent=opponent
        )


def test_a_judge_grades_against_the_best_response_and_sees_the_conversation(mock_endpoint):
    turns = [{"role": role, "content": role.title()} for role in ("system", "user", "assistant", "user")]
    records = [Record(turns, [Response("worse", 1), Response("best", 0)]), Record(turns)]
    judge = make_endpoint_model(
        mock_endpoint, make_judge_script(lambda case: 4 if case["reference"] == "best" else 1), "judge"
    )
    assert run_benchmark(make_endpoint_model(mock_endpoint, "Hi"), "judge", records=records, judge=judge)["scores"] == [
        0.75
    ]
    assert next(body for body in mock_endpoint.requests if body["model"] == "mock")["messages"] == turns


def test_free_text_gets_rouge_bleu_and_chrf(mock_endpoint, tmp_path):
    path = write_table(tmp_path / "pairs.csv", [["Source", "Reference"], ["Die Katze", "the cat sat on the mat"]])
    result = run_benchmark(make_endpoint_model(mock_endpoint, "the cat sat on the mat"), "references", path)
    assert result["metrics"] == pytest.approx(
        dict.fromkeys(["rouge1", "rouge2", "rougeL", "corpus_bleu", "corpus_chrf"], 1)
    )


def test_a_refused_prompt_is_no_answer_and_is_in_no_score(mock_endpoint):
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    records = [Record(turns[:1], [Response("Hello")]), Record(turns, [Response("Hello")])]
    model, judge = (
        make_endpoint_model(mock_endpoint, "Hello", max_messages=1),
        make_endpoint_model(mock_endpoint, "A", "judge"),
    )
    result = run_benchmark(model, "references", records=records)
    assert (result["score"], result["count"], result["unanswered"], result["scores"]) == (1, 1, 1, [1, None])
    assert result["items"][1]["answer"] is None
    assert result["notes"][0].startswith("1 of 2 items were not scored")
    assert run_benchmark(judge, "pairwise", records=records, judge=judge, opponent=model)["scores"] == [0.5, None]
    with pytest.raises(Refused, match="No item was answered"):
        run_benchmark(model, "references", records=records[1:])
    with pytest.raises(Refused, match="Wrong size"):
        run_benchmark(
            make_endpoint_model(mock_endpoint, "", status=400, message="Wrong size"), "references", records=records
        )


def test_an_endpoint_writes_its_choice_and_is_refused_a_task_of_likelihoods(mock_endpoint, tmp_path):
    replies = {"Q1": "B", "Q2": "**b) Two**", "Q3": "I think the answer is (B).", "Q4": "two", "Q5": "A guess: B"}
    replies |= {"Q6": "A.", "Q7": "A or B? B or C?"}
    path = write_table(
        tmp_path / "own.csv", [["question", *"ABC", "answer"], *([q, "1", "Two", "3", "B"] for q in replies)]
    )
    model = make_endpoint_model(mock_endpoint, make_answer_script(replies))
    with pytest.raises(Unsupported, match="log-probabilities"):
        build_benchmark(model, "mmlu", path)
    assert not mock_endpoint.requests
    result = run_benchmark(model, "questions", path)
    assert [item["predicted"] for item in result["items"]] == [1, 1, 1, 1, 1, 0, None]
    assert (result["score"], result["chance"]) == pytest.approx((5 / 7, 1 / 3))


def test_a_thought_is_not_the_answer_and_does_not_use_up_the_answers_tokens(mock_endpoint, tmp_path):
    path = write_jsonl(tmp_path / "own.jsonl", [{"question": "Capital?", "answer": "Paris"}])
    model = make_endpoint_model(mock_endpoint, [" "] * 100 + ["Paris"], reasoning="Lyon, perhaps")
    assert run_benchmark(model, "questions", path)["items"][0]["answer"] == "Paris"
    assert run_benchmark(model, "questions", path, max_tokens=64)["items"][0]["cut_off"]
    old = [Record([{"role": "user", "content": "Capital?"}], [Response("<think>Hm.</think>Paris")])]
    assert run_benchmark(model, "questions", records=old)["score"] == 1


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("gsm8k", {"question": "Why?"}, "x.jsonl, row 1: “answer” is missing"),
        ("gsm8k", {"question": "Why?", "answer": "So."}, "ends on no number"),
        ("squad_v2", {"paragraphs": [3]}, "not in the publisher's format"),
        ("questions", {"question": "Q", "choices": ["x", "y"], "answer": "z"}, "is none of the choices"),
        ("questions", {"question": "Q", "choices": ["1", "2"], "answer": 1}, "could be more than one"),
        ("questions", {"question": "Q", "A": "x", "C": "y", "answer": "A"}, "choice B is blank"),
    ],
)
def test_a_bad_row_is_named(mock_endpoint, tmp_path, task, row, message):
    with pytest.raises(Refused, match=message):
        build_benchmark(make_endpoint_model(mock_endpoint, ""), task, write_jsonl(tmp_path / "x.jsonl", [row]))


def test_answers_that_were_cut_off_are_counted(mock_endpoint, tmp_path):
    model = make_endpoint_model(
        mock_endpoint, make_answer_script({"is 1 ": "1000", "is 2 ": "Let me think: it is 2000"})
    )
    result = run_benchmark(model, "gsm8k", write_jsonl(tmp_path / "test.jsonl", SUMS[:2]), max_tokens=3)
    assert (result["scores"], result["notes"]) == (
        [1, 0],
        ["1 of 2 items had an answer that the limit on tokens cut off."],
    )


@pytest.mark.parametrize("task", ["judge", "hle", "pairwise", "agreement"])
def test_a_case_that_the_judge_refuses_is_in_no_score(mock_endpoint, tmp_path, task):
    def refuse(body):
        return make_error_response(400, "Filtered.", code="content_filter") if "rude" in get_last_text(body) else None

    records = [Record([{"role": "user", "content": t}], [Response("Hi"), Response("No", 1)]) for t in ("kind", "rude")]
    rows = [{"question": record.prompt, "answer": "Hi"} for record in records]
    verdict = {"judge": "5", "hle": "yes"}.get(task, "A")
    model, judge = (
        make_endpoint_model(mock_endpoint, "Hi"),
        make_endpoint_model(mock_endpoint, verdict, "judge", refuse=refuse),
    )
    data = {"records": records} if task == "agreement" else {"path": write_jsonl(tmp_path / "hle.jsonl", rows)}
    result = run_benchmark(judge if task == "agreement" else model, task, judge=judge, opponent=model, **data)
    assert result["scores"] == [0.5 if verdict == "A" else 1, None]
