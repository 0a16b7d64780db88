"""The one on-policy trainer: the model samples rollouts, a `Reward` or a teacher scores them, and a loss follows.

| Method | Advantages | Held near |
|---|---|---|
| GRPO | Rewards, standardized within a prompt's group | The reference model |
| PPO | GAE, from a value head | The reference model |
| On-policy distillation | None | A teacher |
| Improve | The best and the worst of a group | The reference model, tilted toward rewarded tokens |
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from inference.degeneration import find_degeneration
from inference.llm.reward import RewardBackend
from inference.messages import format_answer
from inference.protocol import ModelSpec, Sampling
from training.data.packing import Example
from training.methods import losses
from training.methods.language import LanguageMethod
from training.methods.rollouts import Rollout, RolloutGenerator, RolloutGroup
from training.rewards import Case, Reward, score_groups

MAX_HELD_OUT_SAMPLES = 4  # rollouts of each held-out prompt


class OnPolicyMethod(LanguageMethod):
    reward: Reward
    temperature = 1.0  # of training rollouts

    def setup(self) -> None:
        super().setup()
        task = self.task
        self.generator = RolloutGenerator(self.student, self.builder.limit, self.settings.max_new_tokens)
        is_on_one_gpu = self.student.device.type == "cuda" and self.settings.devices == 1
        if is_on_one_gpu and self.settings.description.on_policy and task.plan.memory_mb:
            self.student.enable_vllm_rollouts(task.plan.memory_mb * 2**20)
        if task.reward:
            self.reward = task.reward
        elif self.settings.description.guide == "reward":
            assert task.guide is not None
            self.reward = partial(_score_in_process, RewardBackend(task.guide, self.student.device), task.guide)

    def sample_groups(self, examples: list[Example], step: int | None) -> list[RolloutGroup]:
        """Return the rollouts of a training step's prompts, or of held-out prompts if `step` is None."""
        if not examples:
            return []
        settings = self.settings
        # Held-out prompts get the same seed before and after training, so that chance explains less of the difference.
        seed = settings.seed, 0 if step is None else step + 1, examples[0].number
        count = min(settings.samples, MAX_HELD_OUT_SAMPLES) if step is None else settings.samples
        return self.generator.generate(examples, count, Sampling(temperature=self.temperature), seed)

    def score(self, groups: Sequence[RolloutGroup]) -> list[list[float]]:
        """Return the reward of each rollout of each group."""
        return score_groups(self.reward, [(group.record, group.messages) for group in groups])

    def roll_out(self, examples: list[Example], step: int | None) -> list[Example]:
        """Return each prompt's rollouts as the sequences of one example, with their rewards in `extra["scores"]`."""
        groups = self.sample_groups(examples, step)
        rollouts = [group.to_example() for group in groups]
        for example, group, scores in zip(rollouts, groups, self.score(groups), strict=True):
            if step is not None:
                scores = penalize_loops(group.rollouts, scores)
            example.extra["scores"] = torch.tensor(scores, dtype=torch.float32, device=self.student.device)
        return rollouts


def penalize_loops(rollouts: Sequence[Rollout], scores: Sequence[float]) -> list[float]:
    """Give the lowest of `scores` to each rollout that repeats itself up to the token limit.

    Many rewards, such as a keyword check or a length bonus, would reinforce such a loop.
    """

    def is_loop(rollout: Rollout) -> bool:
        return not rollout.sample.complete and find_degeneration(format_answer(rollout.message)) == "repetition"

    return [min(scores) if is_loop(rollout) else score for rollout, score in zip(rollouts, scores, strict=True)]


def correct_for_sampler(token_losses: Tensor, logprobs: Tensor, examples: list[Example]) -> Tensor:
    """Weight `token_losses` by the gap between `logprobs` and vLLM's own, if vLLM sampled the `examples`."""
    samples = [sample for example in examples for sample in example.extra["samples"]]
    if any(sample.token_logprobs is None for sample in samples):
        return token_losses
    sampler_logprobs = logprobs.new_tensor([logprob for sample in samples for logprob in sample.token_logprobs])
    return token_losses * losses.compute_importance_weights(logprobs, sampler_logprobs)


def sum_rewards(examples: list[Example]) -> Tensor:
    return torch.stack([example.extra["scores"].sum() for example in examples])


def _score_in_process(backend: RewardBackend, spec: ModelSpec, cases: Sequence[Case]) -> list[float]:
    return backend.score_replies(spec, [(record.context, format_answer(reply)) for record, reply in cases])
