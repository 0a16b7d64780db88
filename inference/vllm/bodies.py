"""The bodies of requests to vLLM's /v1/completions. Prompts and results are token ids."""

import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np

from inference.protocol import Priority, Sampling

BACKGROUND_PRIORITY = 1_000_000  # vLLM serves lower priorities first
MAX_TEMPERATURE = 2  # vLLM refuses more
_SAMPLING_FIELDS = {"top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}


def build_request_body(model_name: str, owner: str, priority: Priority, queue_position: int = 0) -> dict[str, Any]:
    return {
        "model": model_name,
        "priority": queue_position + (BACKGROUND_PRIORITY if priority == "background" else 0),
        "cache_salt": hashlib.sha256(owner.encode()).hexdigest(),  # Owners never share cached prompts.
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def build_sampling_options(
    prompt: list[int], sampling: Sampling, stop_ids: Collection[int], context_length: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Return the options for one sample. If `sampling` has a seed, `rng` gives this sample's."""
    options = sampling.model_dump(mode="json", include=_SAMPLING_FIELDS) | {
        "prompt": prompt,
        "temperature": min(sampling.temperature, MAX_TEMPERATURE),
        "max_tokens": min(sampling.max_tokens, context_length - len(prompt)),
        "stop_token_ids": sorted(stop_ids),
    }
    if sampling.seed is not None:
        options["seed"] = int(rng.integers(2**62))
    if sampling.logit_bias:
        options["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return options
