import math

import pytest

from tests.support.datasets import make_assistant_turn, make_ranking, make_user_turn
from tests.support.requirements import require_module
from training.records import Record, Response
from webapp.datasets import actions, versions

FOLLOW_UP = [make_user_turn("Hi"), make_assistant_turn("Hello"), make_user_turn("And?")]


@pytest.mark.parametrize(
    ("method", "records"),
    [
        ("SFT", [make_ranking("Q", "A"), Record(FOLLOW_UP, [Response("A")], endorses_context=True)]),
        ("SFT", [make_ranking("Q", "A"), Record(FOLLOW_UP, [Response("A")])]),
        ("SFT", [Record([], [Response("Some prose.")]), Record([], [Response("More of it.")])]),
        (
            "DPO",
            [
                make_ranking("Q", "A", "B", "C"),
                Record(FOLLOW_UP, [Response("A", 1), Response("B")]),
                make_ranking("R", "A"),
            ],
        ),
        ("KTO", [make_ranking("Q", "A"), Record(FOLLOW_UP, [Response("B", bad=True)])]),
    ],
    ids=["messages", "completions", "text", "pairs", "unpaired"],
)
def test_a_trl_trainer_takes_a_step_on_the_export(db, tiny_model, tmp_path, method, records):
    trl, datasets = require_module("trl"), require_module("datasets")
    path = tmp_path / "export.jsonl"
    path.write_bytes(b"".join(actions.export(versions.freeze("d", records), "trl").iter_lines()))
    data = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = getattr(trl, f"{method}Config")(
        str(tmp_path / "run"), max_steps=1, per_device_train_batch_size=2, use_cpu=True, bf16=False, **quiet
    )
    trainer = getattr(trl, f"{method}Trainer")(model=str(tiny_model), args=config, train_dataset=data)
    assert len(trainer.train_dataset) == len(data)
    assert 0 < trainer.train().training_loss < math.inf
