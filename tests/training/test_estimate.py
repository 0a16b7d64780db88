from dataclasses import replace

import pytest

from inference.architecture import Architecture
from inference.llm import loading
from tests.support.tuning import make_instructions, make_task, make_texts
from training.config.estimate import Device, Estimator
from training.config.settings import Settings
from training.config.workload import Workload, build_new_architecture
from training.run.session import load_method

SEVEN_BILLION = Architecture("llama", 6_738_415_616, 262_144_000, 32, 4096, 11008, 4096, 32_000, 4096, 2_498_560)
WORK = Workload(examples=1000, held_out=100, tokens=600, read=300, largest=1024, shared=24)


def plan(free_mb, gpu=True, fast=True, **settings):
    return Estimator(
        Settings.from_defaults("sft", **settings), SEVEN_BILLION, WORK, Device(gpu, free_mb, fast, 1e14)
    ).plan()


def test_a_new_model_has_the_architecture_that_was_estimated(tmp_path):
    task = make_task("pretrain", None, tmp_path, from_scratch="tiny")
    measured = loading.measure(load_method(task, make_texts()).student.spec.source)
    expected = build_new_architecture(task.settings, measured.vocabulary)
    assert expected.parameters == pytest.approx(measured.parameters, rel=0.01)
    assert expected == replace(measured, parameters=expected.parameters)


def test_a_model_is_sharded_only_when_one_device_cannot_hold_it():
    single, two, eight = (plan(80_000, tuning="full", devices=count) for count in (1, 2, 8))
    assert not single.fits and not single.sharded
    assert two.sharded and eight.sharded and eight.fits and not eight.checkpointing
    assert not plan(80_000, devices=8).sharded and plan(12_000, devices=8).sharded


def test_less_memory_means_smaller_micro_batches_then_checkpointing():
    ample, tight, tighter, hopeless = map(plan, (80_000, 32_000, 19_000, 12_000))
    assert ample.micro_tokens > tight.micro_tokens and not tight.checkpointing
    assert tighter.checkpointing and tighter.fits and tighter.seconds > tight.seconds
    assert not hopeless.fits and plan(12_000, tuning="qlora").fits


def test_bfloat16_is_chosen_only_where_it_is_fast():
    assert (plan(10**6).precision, plan(10**6, gpu=False, fast=False).precision) == ("bfloat16", "float32")
    assert plan(10**6, precision="float32").precision == "float32"


def test_a_sample_stands_for_the_whole_dataset():
    shape, settings = replace(SEVEN_BILLION, vocabulary=259), Settings.from_defaults("sft", held_out=0)
    work = Workload.from_sample(make_instructions(50), 5000, shape, settings)
    assert work.examples == 5000 and work.read == pytest.approx(14.4, abs=0.5)
