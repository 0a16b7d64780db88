import pytest
from hypothesis import given
from hypothesis import strategies as st

from training.config.defaults import LARGE_DATASET_SIZE, SMALL_DATASET_SIZE
from training.config.descriptions import TRAIN_METHODS
from training.config.settings import Settings


@pytest.mark.parametrize("records", [LARGE_DATASET_SIZE, 100 * LARGE_DATASET_SIZE])
def test_dpo_on_plenty_of_rankings_is_gentle(records):
    settings = Settings.from_defaults("dpo", records)
    assert (settings.learning_rate, settings.batch_size, settings.epochs, settings.beta) == (5e-5, 8, 2, 0.1)


def test_dpo_on_few_rankings_takes_one_epoch_of_small_firm_steps():
    settings = Settings.from_defaults("dpo", SMALL_DATASET_SIZE)
    assert (settings.learning_rate, settings.batch_size, settings.epochs, settings.beta) == (9e-4, 2, 1, 0.02)


def test_five_times_the_rankings_only_halve_the_rate():
    settings = Settings.from_defaults("dpo", 5 * SMALL_DATASET_SIZE)
    assert (settings.learning_rate, settings.batch_size, settings.epochs, settings.beta) == (4.4e-4, 3, 1.2, 0.03)


@given(st.sampled_from(sorted(TRAIN_METHODS)), st.integers(1, 5000), st.integers(0, 5000))
def test_more_records_never_raise_the_rate_or_shrink_the_batch(method, records, more):
    few, many = Settings.from_defaults(method, records), Settings.from_defaults(method, records + more)
    assert few.learning_rate >= many.learning_rate and 1 <= few.batch_size <= many.batch_size


@pytest.mark.parametrize(
    ("width", "expected"), [(64, 3e-4), (576, 3e-4), (960, 2.3e-4), (2048, 1.6e-4), (4096, 1.1e-4)]
)
def test_the_rate_falls_with_the_width_of_the_model(width, expected):
    assert Settings.from_defaults("sft", width=width).learning_rate == expected
    assert Settings.from_defaults("sft", width=width, learning_rate=1e-3).learning_rate == 1e-3


def test_a_chosen_setting_is_not_scaled():
    assert Settings.from_defaults("dpo", SMALL_DATASET_SIZE, learning_rate=1e-5).learning_rate == 1e-5


def test_the_rate_for_all_weights_grows_less():
    assert Settings.from_defaults("dpo", SMALL_DATASET_SIZE, tuning="full").learning_rate == pytest.approx(
        2e-6 * 18**0.5, rel=0.01
    )
