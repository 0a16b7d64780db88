"""Values worked out on paper."""

from math import log

import pytest
from torch import tensor

from training.data.packing import Example
from training.methods import losses
from training.methods.language import _compute_ranking_metrics
from training.run.optimizer import compute_learning_rate_factor


def test_bradley_terry():
    # Odds of 1:1, 3:1 and 1:3 give the winner 1/2, 3/4 and 1/4.
    got = losses.compute_bradley_terry_loss(tensor([0, log(3), -log(3)]))
    assert got.tolist() == pytest.approx([log(2), log(4 / 3), log(4)])


def test_dpo():
    # The winner became 9 times likelier and the loser stayed. With beta 1/2 that is odds of 3:1.
    winner, loser = losses.compute_dpo_scores(tensor([0.9, 0.05]).log(), tensor([0.1, 0.05]).log(), beta=0.5)
    assert losses.compute_bradley_terry_loss(winner - loser).item() == pytest.approx(log(4 / 3))


def test_cpo():
    winner, loser = losses.compute_cpo_scores(tensor([0.8, 0.05]).log(), beta=0.5)  # The square root of 16 is 4:1.
    assert losses.compute_bradley_terry_loss(winner - loser).item() == pytest.approx(log(5 / 4))


def test_a_ranking_weighs_as_much_as_a_pair():
    three = Example([None] * 3, pairs=[(2, 0), (2, 1), (0, 1)])
    two = Example([None] * 2, pairs=[(0, 1)])
    got = _compute_ranking_metrics([three, two], tensor([0, 0, log(3), 0, log(3)]))
    assert got["loss"].tolist() == pytest.approx([(2 * log(4 / 3) + log(2)) / 3, log(4)])
    assert got["accuracy"].tolist() == [2.5, 0]  # two right and one tied; one wrong


def test_divergence_is_from_the_teacher():
    student, teacher = tensor([[0.25, 0.75]]).log() + 7, tensor([[0.5, 0.5]]).log()
    assert losses.compute_kl_divergence(student, teacher).item() == pytest.approx(log(2) / 2 + log(2 / 3) / 2, abs=1e-6)


def test_advantages():
    # The errors are 0 + 2 - 1, 0 + 1 - 2 and 5 + 0 - 1. Each advantage adds half of the next.
    assert losses.compute_gae(tensor([0.0, 0, 5]), tensor([1.0, 2, 1]), 0.5).tolist() == [1.5, 1, 4]


def test_clipping_removes_only_the_gain():
    ratios, advantage = tensor([2, 2, 0.5, 0.5, 1.1]), tensor([1.0, -1, 1, -1, 2])
    got = losses.compute_clipped_policy_loss(ratios.log(), tensor(0.0), advantage, 0.2)
    assert got.tolist() == pytest.approx([-1.2, 2, -0.5, 0.8, -2.2])
    got = losses.compute_clipped_value_loss(tensor([1.0, -1]), tensor(0.0), tensor(1.0), 0.2)
    assert got.tolist() == pytest.approx([0.8**2 / 2, 2])


def test_the_rate_rises_then_falls_and_is_never_zero():
    rates = [compute_learning_rate_factor(step, 40) for step in range(40)]
    assert rates[:3] == [0.5, 1, pytest.approx(38 / 39)] and rates[-1] == pytest.approx(1 / 39)
    assert compute_learning_rate_factor(0, 1) == 1
