"""Improve's configuration of the on-policy trainer.

Each step trains on the best and the worst rollout of a prompt, which carry most of a group's signal for a fraction of
the work. A KL penalty at each token holds the model to the reference model, tilted toward a style if there is one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from inference.llm.chat_format import TemplateOptions
from inference.messages import Message, format_answer, make_assistant_message
from training.data.packing import Example, Pack
from training.improve.config import DEFAULT_CONFIG, ImproveConfig
from training.improve.decisions import DECISION_WEIGHT, compute_decision_losses, draw_decision_examples
from training.improve.style_reward import StyleReward
from training.improve.tilt import StyleTilt
from training.methods.on_policy_distill import TokenTargetMethod
from training.methods.rollouts import RolloutGroup
from training.rewards import Case, RevisingReward

# Keeps gradients under the clipping norm. Clipped, every step would be as large as the first, signal or none.
LOSS_SCALE = 0.1


class ImproveMethod(TokenTargetMethod):
    units = {"policy_loss": "tokens", "kl": "tokens", "decision_loss": "records", "reward": "records"}
    objective = {"policy_loss": LOSS_SCALE, "kl": LOSS_SCALE, "decision_loss": DECISION_WEIGHT}
    config = DEFAULT_CONFIG
    style: StyleReward | None = None

    def configure(self, config: ImproveConfig, style: StyleReward | None) -> None:
        """Train against the sum of `style` and the task's reward, of which one may be missing."""
        self.config, self.style, self.temperature = config, style, config.temperature
        self._rewards = [reward for reward in (self.task.reward, style) if reward]
        self.reward = self._sum_rewards
        max_new_tokens = self.settings.max_new_tokens
        if style:
            self._tilt = StyleTilt(style, config, sorted(self.student.chat.stop_ids), self.student.device)
        if style and not self.task.reward:  # The style reward has seen no longer answers.
            max_new_tokens = min(max_new_tokens, style.max_length)
        self.generator = replace(
            self.generator, max_new_tokens=max_new_tokens, max_reasoning_tokens=config.max_reasoning_tokens
        )

    @torch.no_grad()
    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        groups = self.sample_groups(examples, step)
        scores = self.score(groups)
        worst_cases = [
            (group.record, group.messages[int(np.argmin(row))]) for group, row in zip(groups, scores, strict=True)
        ]
        revisions = self._revise(worst_cases)
        pairs = [self._select_pair(*arguments) for arguments in zip(groups, scores, revisions, strict=True)]
        # A pair without an advantage has no gradient unless the target is tilted. One stays, to report the reward.
        useful_pairs = [pair for pair in pairs if self.style or any(pair.extra["advantages"])] or pairs[:1]
        prepared = useful_pairs + draw_decision_examples(self, step or 0)
        for example in prepared:
            example.extra["step_reward"] = float(np.mean(scores))
        self.attach_targets(prepared)
        return prepared

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        divergence, logprobs = self.compute_divergence(examples, pack)
        advantages = logprobs.new_tensor([value for example in examples for value in example.extra["advantages"]])
        sequence_logprobs = pack.sum_per_sequence(logprobs)
        return {
            "policy_loss": -pack.sum_per_example(sequence_logprobs * advantages) / self.settings.beta,
            "decision_loss": compute_decision_losses(examples, sequence_logprobs),
            "kl": pack.sum_per_example(pack.sum_per_sequence(divergence)),
            "reward": logprobs.new_tensor([example.extra["step_reward"] for example in examples]),
        }

    def iter_target_logits(self, examples: list[Example], pack: Pack) -> Iterator[Tensor]:
        for sequence, logits in zip(pack.sequences, self.student.iter_reference_logits(pack), strict=True):
            yield self._tilt.apply(logits, sequence.labels.tolist()) if self.style else logits

    def compute_likelihoods(self, cases: Sequence[Case]) -> list[float]:
        """Return each reply's mean token log-probability under the reference model, without its reasoning."""

        def score(examples: list[Example], pack: Pack) -> None:
            for example, logits in zip(examples, self.student.iter_reference_logits(pack), strict=True):
                labels = example.sequences[0].labels.tolist()
                logprobs = logits.log_softmax(-1)[range(len(labels)), labels]
                # To stop sooner than the reference model would is no lack of fluency.
                example.extra["likelihood"] = float(logprobs[: max(1, len(labels) - 1)].mean())

        examples = []
        for record, reply in cases:
            prompt = self.student.chat.encode_prompt(record.context, options=TemplateOptions(record.tools))
            rollout = self.generator.encode(record, prompt, make_assistant_message(format_answer(reply)))
            examples.append(RolloutGroup(record, prompt, [rollout]).to_example(answers_only=True))
        self.batcher.map_micro_batches(examples, score)
        return [example.extra["likelihood"] for example in examples]

    def _sum_rewards(self, cases: Sequence[Case]) -> list[float]:
        return np.sum([reward(cases) for reward in self._rewards], axis=0).tolist()

    def _revise(self, cases: Sequence[Case]) -> list[tuple[Message, float] | None]:
        """Return the best revision that a reward offers for each case, with its score."""
        revisions: list[tuple[Message, float] | None] = [None] * len(cases)
        for reward in self._rewards:
            if not isinstance(reward, RevisingReward):
                continue
            offers = {index: reply for index, reply in enumerate(reward.revise(cases)) if reply}
            scores = self.reward([(cases[index][0], reply) for index, reply in offers.items()]) if offers else []
            for (index, reply), score in zip(offers.items(), scores, strict=True):
                previous = revisions[index]
                if previous is None or score > previous[1]:
                    revisions[index] = reply, score
        return revisions

    def _select_pair(self, group: RolloutGroup, scores: list[float], revision: tuple[Message, float] | None) -> Example:
        """Return the best and the worst rollout. A revision that scores as high replaces the best.

        Revisions teach what the model never samples by itself.
        """
        best, best_score = group.rollouts[int(np.argmax(scores))], max(scores)
        worst, worst_score = group.rollouts[int(np.argmin(scores))], min(scores)
        if revision and revision[1] >= best_score:
            message = revision[0].copy()
            if reasoning := worst.message.get("reasoning_content"):
                message["reasoning_content"] = reasoning
            best, best_score = self.generator.encode(group.record, group.prompt, message), revision[1]
        pair = replace(group, rollouts=[best, worst]).to_example(answers_only=True)
        advantage = (best_score - worst_score) / 2
        pair.extra["advantages"] = [advantage, -advantage]
        return pair
