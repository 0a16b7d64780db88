"""The target distribution for a style: the reference model's, tilted toward the tokens that earn reward.

With a reward that is a sum over tokens, the best policy under a KL penalty adds each token's reward to its logit,
except for what the token leads to later. The policy gradient has only that remainder to learn.
"""

import numpy as np
import torch
from torch import Tensor

from training.improve.config import ImproveConfig
from training.improve.features import START
from training.improve.style_reward import StyleReward

MAX_BIAS = 4.0  # nats, for one token; twice that for a stop token
SATURATION_REWARD = 2.0  # the reward within one answer at which the tilt has faded by half
LOOP_PENALTY = 1.5  # nats, for the token that would repeat a 4-gram


class StyleTilt:
    def __init__(self, style: StyleReward, config: ImproveConfig, stop_ids: list[int], device: torch.device) -> None:
        self._style, self._stop_ids, self._tilt = style, stop_ids, config.tilt
        self._bias = self._to_bias(torch.tensor(style.token_rewards, dtype=torch.float32, device=device))
        weights = style.sequence_weights
        stop_reward = (weights["length"] + weights["words"]) * np.log(0.5)  # Stopping is taken to halve the length.
        self._stop_bias = float(np.clip(config.tilt * stop_reward, -2 * MAX_BIAS, 2 * MAX_BIAS))
        likelihood_reward = weights["fluency"] / style.features.mean_length
        self._logit_scale = 1 + config.sharpening + float(np.clip(config.tilt * likelihood_reward, 0, 1))

    def apply(self, logits: Tensor, answer: list[int]) -> Tensor:
        """Tilt the reference model's `logits` for the tokens of `answer` in place, and return them."""
        style = self._style
        previous_tokens = [START, *answer[:-1]]
        follower_rewards = [style.pair_rewards.get(previous, {}) for previous in previous_tokens]
        pair_rewards = [rewards.get(token, 0) for rewards, token in zip(follower_rewards, answer, strict=True)]
        token_rewards = style.token_rewards[answer] + pair_rewards
        reward_so_far = logits.new_tensor(token_rewards.cumsum() - token_rewards)
        fade = torch.sigmoid(1.5 * (SATURATION_REWARD - reward_so_far))

        logits.mul_(self._logit_scale).addr_(fade, self._bias)
        logits[style.min_length :, self._stop_ids] += self._stop_bias
        for index, rewards in enumerate(follower_rewards):
            if rewards:
                logits[index, list(rewards)] += fade[index] * self._to_bias(logits.new_tensor(list(rewards.values())))
        _penalize_loops(logits, answer)
        return logits

    def _to_bias(self, rewards: Tensor) -> Tensor:
        return MAX_BIAS * torch.tanh(self._tilt * rewards / MAX_BIAS)


def _penalize_loops(logits: Tensor, answer: list[int]) -> None:
    followers: dict[tuple[int, ...], set[int]] = {}
    for index in range(3, len(answer)):
        seen = followers.setdefault(tuple(answer[index - 3 : index]), set())
        if seen:
            logits[index, list(seen)] -= LOOP_PENALTY
        seen.add(answer[index])
