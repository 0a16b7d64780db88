"""GRPO (Shao et al., 2024): each answer is compared with the others to the same prompt, so no value head is needed.

The loss is a mean over all tokens of the step (Yu et al., 2025), and each batch of answers is used for one update.
"""

import torch
from torch import Tensor

from training.data.packing import Example, Pack
from training.methods import losses
from training.methods.on_policy import OnPolicyMethod, correct_for_sampler, sum_rewards


class Grpo(OnPolicyMethod):
    def setup(self) -> None:
        super().setup()
        self.units = {"loss": "tokens", "reward": "answers", "length": "answers"}
        if self.settings.beta:
            self.units["kl"] = "answers"

    @torch.no_grad()
    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        rollouts = self.roll_out(examples, step)
        for example in rollouts:
            scores = example.extra["scores"]
            example.extra["advantages"] = (
                torch.zeros_like(scores) if step is None else losses.compute_group_advantages(scores)
            )
        return rollouts

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        rewards = sum_rewards(examples)
        measures = {"reward": rewards, "length": pack.sum_per_example(rewards.new_tensor(pack.lengths))}
        # Without a KL penalty, a group whose answers all got the same reward has no gradient.
        has_advantage = torch.stack([example.extra["advantages"].any() for example in examples]).tolist()
        informative = [i for i in range(len(examples)) if self.settings.beta or has_advantage[i]]
        computed = self._compute_losses([examples[i] for i in informative]) if informative else {"loss": rewards[:0]}
        indices = pack.to_tensor(informative)
        return measures | {name: torch.zeros_like(rewards).index_add(0, indices, v) for name, v in computed.items()}

    def summarize_held_out(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"loss": -means["reward"]}

    def _compute_losses(self, examples: list[Example]) -> dict[str, Tensor]:
        pack, beta = Pack(examples, self.student.device), self.settings.beta
        reference = None
        if beta and self.trained:
            with self.student.switch_to_reference() as original:
                reference = original.compute_logprobs(pack)
        logprobs = self.student.compute_logprobs(pack)
        reference = logprobs.detach() if reference is None else reference
        advantages = torch.cat([e.extra["advantages"] for e in examples]).repeat_interleave(
            pack.to_tensor(pack.lengths)
        )
        token_losses = losses.compute_grpo_loss(logprobs, reference, advantages, beta)
        per_token = {"loss": correct_for_sampler(token_losses, logprobs, examples)}
        if beta:
            per_token["kl"] = logprobs.detach() - reference
        return {name: pack.sum_per_example(pack.sum_per_sequence(values)) for name, values in per_token.items()}
