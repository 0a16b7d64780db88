"""Tasks that are scored by likelihood, on a real engine."""

import math

import datasets
import pytest
import yaml

from evaluation import tasks
from evaluation.adapter import HarnessModel
from evaluation.benchmarks.choices import describe_subject
from evaluation.benchmarks.harness import load_lm_eval_config
from evaluation.judge import Judge
from inference.client import Client
from inference.errors import ContextFull, Refused
from inference.protocol import ModelSource, ModelSpec
from inference.server import create_app
from tests.support import benchmarks
from tests.support.benchmarks import build_benchmark, run_benchmark, write_jsonl, write_table
from tests.support.servers import serve_app
from training.records import Record, Response

ARC = {
    "question": "What melts ice?",
    "choices": {"text": ["heat", "a cold night"], "label": ["A", "B"]},
    "answerKey": "A",
}


@pytest.fixture(scope="module")
def model(tiny_model):
    spec = ModelSpec(name="tiny", kind="causal", source=ModelSource(location=str(tiny_model)), dtype="float32")
    with serve_app(create_app("secret", 2**32)) as url:
        yield HarnessModel(Client([url], "secret"), spec)


@pytest.fixture(scope="module")
def peer(tiny_model):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(tiny_model), dtype="float32", device="cpu")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """hub(name, configuration, split=rows): `datasets` takes a directory of that name here for the hub's repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def publish(name, configuration, **splits):
        files = [
            {"split": split, "path": write_jsonl(tmp_path / name / f"{split}.jsonl", rows).name}
            for split, rows in splits.items()
        ]
        card = yaml.dump({"configs": [{"config_name": configuration, "data_files": files}]})
        (tmp_path / name / "README.md").write_text(f"---\n{card}---\n")

    return publish


def make_hub_rows(rows):
    return [{"question": r[0], "subject": "astronomy", "choices": r[1:5], "answer": "ABCD".index(r[5])} for r in rows]


def run_lm_eval(peer, path, splits, shots, chat):
    """Log-likelihoods from lm-eval's own task file, evaluator and transformers back end."""
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.evaluator import evaluate

    data = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    task = ConfigurableTask(
        config=load_lm_eval_config(path) | {"custom_dataset": lambda **_: data, "num_fewshot": shots}
    )
    task.set_fewshot_seed(1234)
    loaded = {"tasks": {task.task_name: task}, "groups": {}}
    results = evaluate(peer, loaded, apply_chat_template=chat, fewshot_as_multiturn=chat, bootstrap_iters=0)
    return [[resp[0][0] for resp in sample["resps"]] for sample in results["samples"][task.task_name]]


@pytest.mark.parametrize("chat", [False, True])
def test_likelihoods_are_those_of_lm_eval_itself(model, peer, tmp_path, chat):
    others = [benchmarks.WINOGRANDE | {"option2": name} for name in ("cup", "jar", "pot", "pan")]
    write_jsonl(tmp_path / "winogrande/dev.jsonl", others[:1])
    write_jsonl(tmp_path / "winogrande/train_xl.jsonl", others[1:])
    benchmarks.write_mmlu(tmp_path / "mmlu")
    for task, path, splits in [
        (
            "mmlu_astronomy",
            "mmlu/default/mmlu_astronomy.yaml",
            {"test": make_hub_rows(benchmarks.PLANETS), "dev": make_hub_rows(benchmarks.MOONS)},
        ),
        ("winogrande", "winogrande/default.yaml", {"validation": others[:1], "train": others[1:]}),
    ][: 1 if chat else 2]:  # WinoGrande's choices come before that line break.
        actual_items = run_benchmark(model, task, tmp_path, shots=2, chat_template=chat)["items"]
        expected_rows = run_lm_eval(peer, path, splits, 2, chat)
        for item, expected in zip(actual_items, expected_rows, strict=True):
            gaps = [a - b for a, b in zip(item["loglikelihoods"], expected, strict=True)]
            # lm-eval also scores the line break that ends a chat template, which is the same for every choice.
            assert gaps == pytest.approx([gaps[0] if chat else 0] * len(gaps), abs=1e-3)


def test_every_subject_is_described_as_lm_eval_describes_it():
    for path in (tasks.get_lm_eval_directory() / "mmlu/default").glob("mmlu_*.yaml"):
        config = load_lm_eval_config(f"mmlu/default/{path.name}")
        assert describe_subject(config["dataset_name"]) == config["description"]


def test_a_limit_is_shared_between_subjects_and_one_file_finds_its_examples(model, tmp_path):
    result = run_benchmark(model, "mmlu", benchmarks.write_mmlu(tmp_path), limit=3)
    assert [(entry["subject"], entry["count"]) for entry in result["subjects"]] == [("anatomy", 2), ("astronomy", 1)]
    assert (result["chance"], result["letters"]["gold"]) == (0.25, pytest.approx([1 / 3, 1 / 3, 0, 1 / 3]))
    assert sum(result["letters"]["predicted"]) == pytest.approx(1)
    (first, *_) = build_benchmark(model, "mmlu", tmp_path / "test/astronomy_test.csv", shots=1).questions
    assert "Which has two moons?" in first.requests[0].args[0]


def test_the_hub_and_the_publishers_files_give_the_same_run(model, hub, tmp_path):
    hub("cais/mmlu", "all", test=make_hub_rows(benchmarks.PLANETS), dev=make_hub_rows(benchmarks.MOONS))
    fetched, read = (
        build_benchmark(model, "mmlu_astronomy", path, shots=2)
        for path in (None, benchmarks.write_mmlu(tmp_path / "files"))
    )
    assert fetched.data_hash == read.data_hash
    assert [entry.requests[0].args for entry in fetched.questions] == [
        entry.requests[0].args for entry in read.questions
    ]
    with pytest.raises(Refused, match=r"allenai/winogrande could not be fetched .* publisher's files"):
        build_benchmark(model, "winogrande")


def test_choices_only_hides_every_question_and_pairs_with_the_full_run(model, tmp_path):
    benchmarks.write_mmlu(tmp_path / "mmlu")
    write_jsonl(tmp_path / "commonsenseqa_dev.jsonl", [benchmarks.COMMONSENSE])
    write_jsonl(tmp_path / "winogrande_dev.jsonl", [benchmarks.WINOGRANDE])
    for task, shots, word in ("mmlu", 1, "Which"), ("commonsense_qa", 0, "bread"), ("winogrande", 0, "held"):
        full, hidden = (
            build_benchmark(model, task, tmp_path, shots=shots, choices_only=hide).questions[0]
            for hide in (False, True)
        )
        assert (word in full.requests[0].args[0], word in hidden.requests[0].args[0]) == (True, False)
        assert (full.key, full.text) == (hidden.key, hidden.text)


def test_mmmlu_takes_its_language_from_the_files_name(model, tmp_path):
    rows = [["", "Question", *"ABCD", "Answer", "Subject"], ["0", "Welcher?", "Elle", "None", "x", "y", "B", "anatomy"]]
    (question,) = build_benchmark(model, "mmmlu", write_table(tmp_path / "mmlu_DE-DE.csv", rows)).questions
    description = load_lm_eval_config("openai-mmmlu/default/mmmlu_de_de_anatomy.yaml", functions=False)["description"]
    assert question.requests[0].args == (f"{description}Welcher?\nA. Elle\nB. None\nC. x\nD. y\nAnswer:", " A")
    assert (question.subject, question.expected) == ("German", "B")


def test_own_questions_may_give_the_answer_as_a_letter_a_text_or_a_position(model, tmp_path):
    rows = [
        {"question": "{{ 7 * 7 }}?", "choices": ["x", "y", "z"], "answer": answer} for answer in ("b", "y", "(B)", 1)
    ]
    rows.insert(1, {"question": "Short?", "answer": "yes"})
    result = run_benchmark(model, "questions", write_jsonl(tmp_path / "own.jsonl", rows), max_tokens=2)
    assert [item["expected"] for item in result["items"]] == ["B", "yes", "B", "B", "B"]
    assert result["items"][0]["question"] == "{{ 7 * 7 }}?\nA. x\nB. y\nC. z"
    assert len(result["items"][0]["loglikelihoods"]) == 3
    assert len({item["key"] for item in result["items"]}) == 5


def test_own_questions_reach_a_local_chat_model_and_an_endpoint_alike(model, mock_endpoint, tmp_path):
    rows = [{"question": "Which?", "choices": ["x", "y"], "answer": "y"}, {"question": "Short?", "answer": "yes"}]
    path, remote = write_jsonl(tmp_path / "own.jsonl", rows), benchmarks.make_endpoint_model(mock_endpoint, "")
    here, there = (
        [entry.requests[0].args[0] for entry in build_benchmark(m, "questions", path).questions]
        for m in (model, remote)
    )
    assert here == there and here[1][-1] == {"role": "user", "content": "Short?"}


def test_a_models_system_prompt_joins_the_tasks_instruction(model, tmp_path):
    pirate = HarnessModel(model.client, model.spec.model_copy(update={"system_prompt": "Be a pirate."}))
    [question] = build_benchmark(
        pirate, "questions", write_jsonl(tmp_path / "own.jsonl", [{"question": "Q", "answer": "A"}])
    ).questions
    assert question.requests[0].args[0][0]["content"].endswith("as possible.\n\nBe a pirate.")
    path = write_jsonl(tmp_path / "dev.jsonl", [benchmarks.WINOGRANDE])
    assert run_benchmark(pirate, "winogrande", path, chat_template=True)["count"] == 1


def test_other_tasks_of_lm_eval_run_from_the_hub_or_a_file(model, hub, tmp_path):
    hub("allenai/ai2_arc", "ARC-Easy", train=[ARC], validation=[ARC], test=[ARC, ARC | {"answerKey": "B"}])
    fetched = run_benchmark(model, "arc_easy")
    assert (fetched["metric"], fetched["metrics"]) == ("acc", {"acc": 0.5, "acc_norm": 0.5})
    assert run_benchmark(model, "arc_easy", tmp_path / "allenai/ai2_arc/test.jsonl")["items"] == fetched["items"]
    assert run_benchmark(model, "ai2_arc", tmp_path / "allenai/ai2_arc/test.jsonl")["count"] == 4
    text = run_benchmark(model, "wikitext", write_jsonl(tmp_path / "pages.jsonl", [{"page": "Some words."}]))
    assert text["score"] == pytest.approx(text["metrics"]["bits_per_byte"])


@pytest.mark.parametrize("task", ["humaneval_plus", "minerva_math_algebra", "leaderboard_math_hard"])
def test_a_task_of_lm_eval_that_would_run_an_answer_is_refused(model, task):
    with pytest.raises(Refused, match="outside the sandbox"):
        build_benchmark(model, task)


def test_bits_per_byte_weighs_each_text_by_its_bytes(model):
    texts = ["é" * 20, "short"]
    logprob = sum(scored.logprob for scored in model.score([("", text) for text in texts]))
    result = run_benchmark(model, "bits_per_byte", records=[Record([], [Response(text)]) for text in texts])
    assert (result["score"], result["higher_is_better"]) == (pytest.approx(-logprob / math.log(2) / 45), False)


@pytest.mark.parametrize("task", ["preferences", "agreement"])
def test_turning_a_ranking_round_turns_its_score_round(model, task):
    context = [{"role": "user", "content": "Hi"}]
    records = [Record(context, [Response("Hello", rank), Response("zzz qq", 1 - rank)]) for rank in (0, 1)]
    assert sum(run_benchmark(model, task, records=records)["scores"]) == 1


def test_a_prompt_past_the_context_is_never_cut_in_silence(model, tmp_path):
    long = "Which of these is it? " * 600
    rows = [[question, "w", "x", "y", "z", "A"] for question in ("Short?", long)]
    custom_result = run_benchmark(
        model, "questions", write_table(tmp_path / "own.csv", [["question", *"ABCD", "answer"], *rows])
    )
    assert custom_result["count"] == 1 and "longer than the 2,048 tokens" in custom_result["items"][1]["unanswered"]
    published = run_benchmark(model, "mmlu", write_table(tmp_path / "astronomy_test.csv", rows))
    assert ["prompt_cut" in item for item in published["items"]] == [False, True]
    assert published["notes"] == ["1 of 2 items were longer than the model's context, and lost their start."]
    records = [Record([{"role": "user", "content": row[0]}], [Response("Yes"), Response("No", 1)]) for row in rows]
    assert run_benchmark(model, "agreement", records=records)["unanswered"] == 1
    with pytest.raises(ContextFull):
        Judge(model).decide_pairs(records[1:])
