"""RLHF with PPO (Ziegler et al., 2019): the model writes answers, and learns from their rewards."""

import torch
from torch import Tensor, nn

from training.data.packing import Example, Pack
from training.methods import losses
from training.methods.on_policy import OnPolicyMethod, correct_for_sampler, sum_rewards

CLIP = 0.2
GAE_LAMBDA = 0.95  # GAE's lambda
TARGET_KL = 6.0  # nats an answer. Above it the penalty grows until the policy comes back.
REWARD_LIMIT = 5.0  # standard deviations


class Ppo(OnPolicyMethod):
    units = {"policy_loss": "tokens", "value_loss": "tokens", "reward": "answers", "kl": "answers"}
    objective = {"policy_loss": 1.0, "value_loss": 0.1}

    def setup(self) -> None:
        super().setup()
        self.value_head = nn.Linear(self.student.head.weight.shape[1], 1, device=self.student.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return super().get_trainable_parameters() | dict(self.value_head.named_parameters("value_head"))

    @torch.no_grad()
    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        rollouts = self.roll_out(examples, step)
        self.batcher.map_micro_batches(rollouts, self._record_rollout_statistics)
        if step is not None:
            self._estimate_advantages(rollouts)
        return rollouts

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        def concatenate(name: str) -> Tensor:
            return torch.cat([part for example in examples for part in example.extra[name]])

        def sum_per_example(per_token: Tensor) -> Tensor:
            return pack.sum_per_example(pack.sum_per_sequence(per_token))

        old = concatenate("logprobs")
        metrics = {"reward": sum_rewards(examples), "kl": sum_per_example(old - concatenate("reference"))}
        if "advantages" not in examples[0].extra:
            return metrics | dict.fromkeys(self.objective, old.new_zeros(len(examples)))
        logprobs, values = self._compute_logprobs_and_values(pack)
        policy_losses = losses.compute_clipped_policy_loss(logprobs, old, concatenate("advantages"), CLIP)
        return metrics | {
            "policy_loss": sum_per_example(correct_for_sampler(policy_losses, old, examples)),
            "value_loss": sum_per_example(
                losses.compute_clipped_value_loss(values, concatenate("values"), concatenate("returns"), CLIP)
            ),
        }

    def summarize_held_out(self, means: dict[str, float]) -> dict[str, float]:
        """Its loss is what RLHF minimizes: the KL penalty less the reward."""
        return {
            "loss": self.settings.beta * means["kl"] - means["reward"],
            "reward": means["reward"],
            "kl": means["kl"],
        }

    def _compute_logprobs_and_values(self, pack: Pack) -> tuple[Tensor, Tensor]:
        hidden = self.student.compute_hidden_states(pack)
        return self.student.compute_logprobs(pack, hidden), self.value_head(hidden.float())[
            pack.to_tensor(pack.rows), 0
        ]

    def _record_rollout_statistics(self, examples: list[Example], pack: Pack) -> None:
        logprobs, values = self._compute_logprobs_and_values(pack)
        reference = logprobs
        if self.trained:
            with self.student.switch_to_reference() as original:
                reference = original.compute_logprobs(pack)
        for name, flat in {"logprobs": logprobs, "values": values, "reference": reference}.items():
            parts = iter(flat.split(pack.lengths))
            for example in examples:
                example.extra[name] = [next(parts) for _ in example.sequences]

    def _estimate_advantages(self, examples: list[Example]) -> None:
        """Scores are normalized by all scores so far, and advantages by this step's, across ranks."""
        extras = [example.extra for example in examples]
        log_ratios = [[a - b for a, b in zip(n["logprobs"], n["reference"], strict=True)] for n in extras]
        score_moments = self._compute_moments([extra["scores"] for extra in extras])
        self.state["scores"] = {
            name: value + self.state.get("scores", {}).get(name, 0) for name, value in score_moments.items()
        }
        penalty = self.state.get("penalty", self.settings.beta)
        for extra, log_ratio in zip(extras, log_ratios, strict=True):
            rewards = [-penalty * tokens for tokens in log_ratio]
            for tokens, score in zip(rewards, extra["scores"], strict=True):
                tokens[-1:] += _normalize(score, self.state["scores"]).clamp(-REWARD_LIMIT, REWARD_LIMIT)
            extra["advantages"] = [
                losses.compute_gae(r, v, GAE_LAMBDA) for r, v in zip(rewards, extra["values"], strict=True)
            ]
            extra["returns"] = [a + v for a, v in zip(extra["advantages"], extra["values"], strict=True)]
        advantage_moments = self._compute_moments([advantage for extra in extras for advantage in extra["advantages"]])
        for extra in extras:
            extra["advantages"] = [_normalize(advantage, advantage_moments) for advantage in extra["advantages"]]
        kl = self._compute_moments([tokens.sum()[None] for log_ratio in log_ratios for tokens in log_ratio])
        excess = min(1.0, kl["sum"] / kl["count"] / TARGET_KL - 1)
        self.state["penalty"] = max(self.settings.beta, penalty * (1 + 0.2 * excess))

    def _compute_moments(self, parts: list[Tensor]) -> dict[str, float]:
        values = torch.cat(parts).double() if parts else torch.zeros(0)
        return self.ranks.sum(
            {"count": len(values), "sum": float(values.sum()), "squares": float(values.square().sum())}
        )


def _normalize(values: Tensor, moments: dict[str, float]) -> Tensor:
    mean = moments["sum"] / moments["count"]
    return (values - mean) / (max(0.0, moments["squares"] / moments["count"] - mean**2) ** 0.5 + 1e-6)
