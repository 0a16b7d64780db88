"""The losses, unreduced. The loop sums them and divides by the whole step's counts."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

MAX_IMPORTANCE_WEIGHT = 2.0


def compute_bradley_terry_loss(margins: Tensor) -> Tensor:
    """For winners' scores less losers' (Bradley and Terry, 1952). A reward model, DPO and CPO differ in the score."""
    return -logsigmoid(margins)


def compute_dpo_scores(logprobs: Tensor, reference: Tensor, beta: float) -> Tensor:
    """The reward that a policy implies (Rafailov et al., 2023, equation 7)."""
    return beta * (logprobs - reference)


def compute_cpo_scores(logprobs: Tensor, beta: float) -> Tensor:
    """Return DPO's implied reward under a uniform reference (Xu et al., 2024, equation 3)."""
    return beta * logprobs


def compute_kto_margins(log_ratios: Tensor, good: Tensor, kl: float, beta: float) -> Tensor:
    """How far each answer's implied reward lies on its label's side of the reference point `kl`."""
    return beta * torch.where(good, log_ratios - kl, kl - log_ratios)


def compute_kto_loss(margins: Tensor) -> Tensor:
    """Ethayarajh et al., 2024, equation 8, before the weights of the two labels."""
    return torch.sigmoid(-margins)


def compute_group_advantages(rewards: Tensor) -> Tensor:
    """The rewards of one prompt's answers, standardized. Exactly zero where they are all equal."""
    standardized = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return torch.where(rewards.min() == rewards.max(), 0.0, standardized)


def compute_importance_weights(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Return each token's weight in a policy loss, where another engine sampled it: truncated importance sampling."""
    return (logprobs.detach() - sampler_logprobs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)


def compute_grpo_loss(logprobs: Tensor, reference: Tensor, advantages: Tensor, beta: float) -> Tensor:
    """For each token (Shao et al., 2024, equations 3 and 4), of answers sampled from the weights as they are.

    The importance ratio is then 1 and is never clipped. It also weighs the KL term, whose gradient it makes unbiased.
    """
    gap = reference - logprobs
    return (logprobs - logprobs.detach()).exp() * (beta * (gap.exp() - gap - 1) - advantages)


def compute_kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logits (Hinton et al., 2015)."""
    target = teacher.log_softmax(-1)
    return (target.exp() * (target - student.log_softmax(-1))).sum(-1)


def compute_top_k_reverse_kl(student: Tensor, target: Tensor) -> Tensor:
    """KL(student || target) for rows of log-probabilities of the same few tokens. All other tokens count as one."""

    def append_remainder(logprobs: Tensor) -> Tensor:
        remainder = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-4)
        return torch.cat([logprobs, remainder.log()], 1)

    student, target = append_remainder(student), append_remainder(target)
    return (student.exp() * (student - target)).sum(1)


def compute_gae(rewards: Tensor, values: Tensor, gae_lambda: float) -> Tensor:
    """Generalized advantage estimates for the tokens of one answer, undiscounted (Schulman et al., 2016)."""
    errors = (rewards + torch.cat([values[1:], values.new_zeros(1)]) - values).tolist()
    for i in reversed(range(len(errors) - 1)):
        errors[i] += gae_lambda * errors[i + 1]
    return values.new_tensor(errors)


def compute_clipped_policy_loss(logprobs: Tensor, old: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017, equation 7)."""
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def compute_clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """The value head's error, with no gain from moving far in one step (Ziegler et al., 2019)."""
    clipped = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
