"""A `Reward` fitted to rankings: the chance that a reply beats the ranked answers on style. It reads no reasoning."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from scipy.special import expit

from inference.degeneration import find_degeneration
from inference.llm.chat_format import ChatFormat
from inference.messages import Message, format_answer
from training.improve import reward_head
from training.improve.features import SEQUENCE_FEATURES, AnswerTokens, Features
from training.records import Record
from training.rewards import Case

DEGENERATE_REWARD = -0.3  # A certain win is 1.
WIN_SOFTNESS = 0.6  # the lead in score that makes a win 73% likely
OVERSHOOT_COST = 0.05  # for each unit of score beyond the best that annotators saw
OFF_TOPIC_COST = 0.4  # for using none of the prompt's words, per unit of the ranked answers' median coverage
MIN_LIKELIHOOD_EFFECT = 0.1  # Below this, likelihood is not worth a pass of the reference model over each rollout.


@dataclass(frozen=True)
class AnswerEncoder:
    chat: ChatFormat
    compute_likelihoods: Callable[[Sequence[Case]], list[float]]

    def encode(self, cases: Sequence[Case], likelihood: float | None = None) -> list[AnswerTokens]:
        """Return the tokens of each reply's answer. With `likelihood`, all get that value and no model runs."""
        likelihoods = self.compute_likelihoods(cases) if likelihood is None else [likelihood] * len(cases)
        answers = []
        for (record, reply), logprob in zip(cases, likelihoods, strict=True):
            prompt_ids = self.chat.encode_text(record.context[-1]["content"])
            answer_ids = [*self.chat.encode_text(format_answer(reply)), self.chat.end_of_turn]
            answers.append(AnswerTokens(np.array(prompt_ids, int), np.array(answer_ids), logprob))
        return answers


def list_comparisons(record: Record) -> list[tuple[int, int]]:
    """Return the record's (winner, loser) pairs, with each tie as a pair in both orders."""
    pairs = list(record.pairs())
    ranks = {index: response.rank for index, response in enumerate(record.responses) if not response.bad}
    ties = [(first, second) for first, second in permutations(ranks, 2) if ranks[first] == ranks[second]]
    return pairs + [tie for tie in ties if tie not in pairs and tie[::-1] not in pairs]


class StyleReward:
    def __init__(
        self, encoder: AnswerEncoder, records: Sequence[Record], groups: list[list[AnswerTokens]], features: Features
    ) -> None:
        """Fit to `records`, whose responses `groups` holds as tokens."""
        self._encoder, self.features = encoder, features
        rows = [features(group) for group in groups]
        rankings = [reward_head.Ranking(row, list_comparisons(r)) for row, r in zip(rows, records, strict=True)]
        self.head = reward_head.fit(rankings, features.is_sparse)
        self._best_replies = _index_best_replies(records)

        answers = [answer for group in groups for answer in group]
        lengths = [len(answer.ids) for answer in answers]
        self.min_length = int(np.quantile(lengths, 0.02))
        self.max_length = max(16, math.ceil(np.quantile(lengths, 0.98)))
        self._median_coverage = float(np.median([features.compute_coverage(answer) for answer in answers]))
        matrix = np.concatenate(rows)
        self._ranked_scores = matrix @ self.head.weights
        self._max_score = float(np.quantile(self._ranked_scores, 0.99))
        self._effects = self._measure_effects(matrix)
        uses_likelihood = abs(self._effects[SEQUENCE_FEATURES["fluency"]]) > MIN_LIKELIHOOD_EFFECT
        self._fixed_likelihood = None if uses_likelihood else float(np.mean([answer.logprob for answer in answers]))
        self._derive_token_rewards()

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        """The reward levels off at the best that annotators saw, so that nothing is gained by exaggerating a style."""
        answers = self._encoder.encode(cases, self._fixed_likelihood)
        scores = self.features(answers) @ self.head.weights
        coverage = np.array([self.features.compute_coverage(answer) for answer in answers])
        rewards = expit((scores[:, None] - self._ranked_scores) / WIN_SOFTNESS).mean(1)
        rewards -= OVERSHOOT_COST * (scores - self._max_score).clip(0, 10)
        rewards -= OFF_TOPIC_COST * (self._median_coverage - coverage).clip(min=0)
        return np.where(self._mark_degenerate(cases, answers), DEGENERATE_REWARD, rewards).tolist()

    def revise(self, cases: Sequence[Case]) -> list[Message | None]:
        """Return the answer that annotators ranked first, or rewrote, for each prompt that has one."""
        return [self._best_replies.get(repr(record.context)) for record, _ in cases]

    def compute_win_rates(self, cases: Sequence[Case], baseline_cases: Sequence[Case]) -> np.ndarray:
        """Return the chance that an annotator prefers one of `cases` to one of `baseline_cases`, for each fold."""
        leads = self._compute_fold_scores(cases)[:, None] - self._compute_fold_scores(baseline_cases)
        return expit(self.head.slope * leads).mean((0, 1))

    def measure_coverage(self, cases: Sequence[Case]) -> float:
        """Return the mean share of a prompt's distinctive words that its reply uses."""
        return float(np.mean([self.features.compute_coverage(answer) for answer in self._encoder.encode(cases, 0.0)]))

    def to_report(self, max_features: int = 6) -> dict[str, Any]:
        """Return the cross-validated accuracy and the strongest features, for the job's page."""
        strongest = sorted(self._effects.items(), key=lambda item: -abs(item[1]))[:max_features]
        threshold = 0.15 * abs(strongest[0][1]) if self.head.has_signal else math.inf
        return {
            "rankings": self.head.rankings,
            "accuracy": self.head.accuracy,
            "interval": self.head.accuracy_interval,
            "favours": [
                {"feature": name, "effect": round(value, 2)} for name, value in strongest if abs(value) > threshold
            ],
        }

    def _measure_effects(self, matrix: np.ndarray) -> dict[str, float]:
        """Return each feature's weight times its standard deviation. The tone's axes count as one feature."""
        names, weights = self.features.names, self.head.weights
        effects: dict[str, float] = defaultdict(float)
        for name, effect in zip(names, matrix.std(0) * weights, strict=False):
            effects[name] += float(effect)
        tone_weights = weights[len(names) :]
        effects[self.features.describe_tone(tone_weights)] = float((matrix[:, len(names) :] @ tone_weights).std())
        return effects

    def _derive_token_rewards(self) -> None:
        """Express the linear model as the score that one more token adds to an answer of the mean length."""
        features, weights = self.features, self.head.weights
        named_count, scale = len(features.names), np.sqrt(features.mean_length)
        count_weights = weights[: features.summed] / scale
        self.token_rewards = features.of_token @ count_weights[: features.of_token.shape[1]]
        self.token_rewards += features.tones @ weights[named_count:] / scale - features.rates @ count_weights
        self.pair_rewards: dict[int, dict[int, float]] = defaultdict(dict)  # previous token -> next token -> score
        for (previous, token), column in features.pair_columns.items():
            if count_weights[column]:
                self.pair_rewards[previous][token] = float(count_weights[column])
        sequence_weights = weights[features.summed : named_count].tolist()
        self.sequence_weights = dict(zip(SEQUENCE_FEATURES, sequence_weights, strict=True))

    def _mark_degenerate(self, cases: Sequence[Case], answers: Sequence[AnswerTokens]) -> np.ndarray:
        """Mark the answers that are empty, loop, or are shorter than nearly all ranked ones."""
        is_short = np.array([len(answer.ids) < self.min_length for answer in answers])
        kinds = [find_degeneration(format_answer(reply)) for _, reply in cases]
        return is_short | np.array([kind in ("empty", "repetition") for kind in kinds])

    def _compute_fold_scores(self, cases: Sequence[Case]) -> np.ndarray:
        answers = self._encoder.encode(cases, self._fixed_likelihood)
        matrix = self.features(answers)
        excess = (matrix @ self.head.weights - self._max_score).clip(min=0)
        scores = matrix @ self.head.fold_weights - excess[:, None]
        return np.where(self._mark_degenerate(cases, answers)[:, None], -1e3, scores)


def _index_best_replies(records: Sequence[Record]) -> dict[str, Message]:
    best_replies = {}
    for record in records:
        winners = [index for index, is_good in record.labels() if is_good and record.responses[index].complete]
        if winners and any(record.pairs()):
            best_replies[repr(record.context)] = record.responses[winners[0]].message
    return best_replies
