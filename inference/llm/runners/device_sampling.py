"""Sampling where the logits are, so that a step sends two numbers for each row to the host, and not a vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inference.sampling import GREEDY_TEMPERATURE, Draw, SampledToken


def sample_tokens(logits: Tensor, draws: Sequence[Draw]) -> list[SampledToken]:
    """Sample one token from each row of `logits` [row, vocabulary], with one transfer to the host.

    It applies temperature, top-k, top-p and min-p as `Sampler.choose` does. A row's token depends only on that row and
    its draw.
    """
    logits = logits.float()
    parameters = torch.tensor(draws, dtype=torch.float64).to(logits.device)
    temperature, top_k, top_p, min_p, uniform = parameters[:, :, None].unbind(1)  # each [row, 1]
    max_logits, greedy_tokens = logits.max(-1, keepdim=True)
    weights = (logits - max_logits).div_(temperature.clamp(min=GREEDY_TEMPERATURE).float()).exp_()
    threshold = min_p.float()  # The likeliest token's weight is 1.
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        threshold = torch.maximum(threshold, _find_truncation_threshold(weights, top_k, top_p))
    cumulative = weights.masked_fill_(weights < threshold, 0).cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
    tokens = torch.where(temperature < GREEDY_TEMPERATURE, greedy_tokens, tokens)
    logprobs = logits.gather(1, tokens) - logits.logsumexp(-1, keepdim=True)
    results = torch.cat([tokens.double(), logprobs.double()], dim=1).tolist()
    return [SampledToken(int(token), logprob) for token, logprob in results]


def _find_truncation_threshold(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the smallest weight in each row that top-k and then top-p keep: [row, 1]."""
    vocabulary = weights.shape[1]
    descending = weights.sort(-1, descending=True).values
    cumulative = descending.cumsum(-1, dtype=torch.float64)
    last_by_count = torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary).long() - 1
    last_by_mass = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last_by_count))
    last = torch.where(top_p < 1, torch.minimum(last_by_count, last_by_mass), last_by_count)
    return descending.gather(1, last)
