"""Scoring and generation in batches, for benchmarks and judges."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inference.errors import ContextFull, Refused
from inference.messages import Message, format_answer, make_assistant_message, prepend_system_prompt
from inference.protocol import (
    Completion,
    Continuation,
    Count,
    Describe,
    Generate,
    ModelInfo,
    ModelSpec,
    Sampling,
    Score,
    Scored,
)
from inference.wire.errors import Filtered

if TYPE_CHECKING:
    from inference.client import Client

Prompt = list[Message] | str
Options = dict[str, Any]  # lm-eval's `generation_kwargs`, and our `tools`, `response_format` and `reasoning_tokens`
DEFAULT_MAX_TOKENS = 256  # as in lm-eval
REASONING_TOKENS = 8192  # more, for a model that spends the task's limit on its thought
PROMPT_REFUSALS = (ContextFull, Filtered)  # about one prompt; any other refusal ends the run
_TEMPLATE_TOKENS = 512  # more than a chat template adds to a conversation written as JSON
_MAX_SAMPLES = 50  # in one request
_MAX_STOPS = 4  # that OpenAI takes


class Unanswered(str):
    """An empty string in place of the answer to a refused prompt. It must not be scored."""

    def __new__(cls, refusal: Refused) -> "Unanswered":
        return super().__new__(cls)

    def __init__(self, refusal: Refused) -> None:
        self.refusal = refusal


class TruncatedText(str):
    """An answer that was truncated by max_tokens."""


def keep_request(request: Generate) -> Generate:
    """Not a lambda, because a rubric's judge is pickled for the training processes."""
    return request


class EvaluatedModel:
    """A model with its own system prompt and sampling defaults. Its answers come without their reasoning."""

    def __init__(
        self, client: "Client", spec: ModelSpec, seed: int = 0, owner: str = "", thinking: bool | None = None
    ) -> None:
        self.client, self.spec, self.seed, self.owner, self.thinking = client, spec, seed, owner, thinking
        self.prepare_request: Callable[[Generate], Generate] = keep_request  # A deployment replaces this.

    @property
    def remote(self) -> bool:
        return self.spec.kind == "endpoint"

    @property
    def has_template(self) -> bool:
        return self.remote or self._info.chat_template

    @property
    def may_think(self) -> bool:
        return self.thinking is not False and (self.remote or self._info.reasoning)

    @cached_property
    def _info(self) -> ModelInfo:
        return self.client.query(Describe(model=self.spec, owner=self.owner))

    def find_overflow(self, context: Prompt, text: str = "") -> ContextFull | None:
        """Return the error if `context` and `text` exceed the context length, where scoring would drop the start; else
        None.
        """
        prompt: Prompt
        if isinstance(context, str):
            prompt = context + text
        else:
            replied = context and context[-1]["role"] == "assistant"
            prompt = prepend_system_prompt(
                context if replied else [*context, make_assistant_message(text)], self.spec.system_prompt
            )
        limit = self._info.context_length
        if not limit or len(json.dumps(prompt)) + _TEMPLATE_TOKENS <= limit:  # A token has at least one byte.
            return None
        with suppress(ContextFull):
            if self.client.query(Count(model=self.spec, prompt=prompt, owner=self.owner)) <= limit:
                return None
        return ContextFull(f"The prompt is longer than the {limit:,} tokens of {self.spec.name}'s context.")

    def score(self, pairs: Sequence[tuple[Prompt, str]], lm_eval: bool = False) -> list[Scored]:
        return self.score_items([Continuation(context=context, text=text) for context, text in pairs], lm_eval)

    def score_items(self, items: Sequence[Continuation], lm_eval: bool = False) -> list[Scored]:
        """One query for all, so that the engine computes what they share once. `lm_eval` is as in `Score`."""
        items = [
            item
            if isinstance(item.context, str)
            else item.model_copy(update={"context": prepend_system_prompt(item.context, self.spec.system_prompt)})
            for item in items
        ]
        return (
            self.client.query(Score(model=self.spec, items=items, lm_eval=lm_eval, owner=self.owner)) if items else []
        )

    def generate(self, requests: Sequence[tuple[Prompt, Options]], n: int = 1) -> list[list[str]]:
        """Generate `n` answers for each (prompt, options) in `requests`."""
        parts = [(index, first) for index in range(len(requests)) for first in range(0, n, _MAX_SAMPLES)]
        generate_requests = [
            self._build_request(*requests[index], first, min(n - first, _MAX_SAMPLES)) for index, first in parts
        ]
        extra_tokens = [requests[index][1].get("reasoning_tokens", REASONING_TOKENS) for index, _ in parts]
        results = self.complete(list(map(self.prepare_request, generate_requests)), extra_tokens)
        answers: list[list[str]] = [[] for _ in requests]
        for (index, _), request, result in zip(parts, generate_requests, results, strict=True):
            if isinstance(result, Refused):
                answers[index] += [Unanswered(result)] * request.n
            else:
                answers[index] += [
                    _extract_answer(completion, _get_stop_strings(requests[index][1])) for completion in result
                ]
        return answers

    def complete(self, requests: list[Generate], extra_tokens: Sequence[int]) -> list[list[Completion] | Refused]:
        """Run prepared `requests`. One whose reasoning uses up max_tokens is retried with its `extra_tokens` added."""
        results = self._complete(requests)
        retries = {}  # Whether an endpoint reasons shows only in its reply.
        for position, (request, result, extra) in enumerate(zip(requests, results, extra_tokens, strict=True)):
            if extra and not isinstance(result, Refused) and any(map(_is_truncated_in_reasoning, result)):
                sampling = request.sampling.model_copy(update={"max_tokens": request.sampling.max_tokens + extra})
                retries[position] = request.model_copy(update={"sampling": sampling})
        for position, result in zip(retries, self._complete(list(retries.values())), strict=True):
            results[position] = result
        return results

    def _build_request(self, prompt: Prompt, options: Options, first_sample: int, n: int) -> Generate:
        lengths = (options.get(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens"))
        sampling = Sampling.model_validate(
            {
                "temperature": options.get("temperature", 0.0) if options.get("do_sample", True) else 0.0,
                "top_p": options.get("top_p"),
                "top_k": max(options["top_k"], 0) if "top_k" in options else None,
                "max_tokens": next(filter(None, lengths), DEFAULT_MAX_TOKENS),
                "stop": _get_stop_strings(options)[: _MAX_STOPS if self.remote else None],
                "seed": self.seed + first_sample,
            }
        )
        return Generate(
            model=self.spec,
            prompt=prompt,
            sampling=sampling,
            n=n,
            continue_last=not isinstance(prompt, str) and prompt[-1]["role"] == "assistant",
            priority="background",
            tools=options.get("tools", []),
            response_format=options.get("response_format"),
            thinking=None if isinstance(prompt, str) else self.thinking,
            owner=self.owner,
        )

    def _complete(self, requests: list[Generate]) -> list[list[Completion] | Refused]:
        results: list[list[Completion] | Refused] = []
        with closing(self.client.complete_many(requests, return_refusals=True)) as completions:
            for result in completions:
                if isinstance(result, Refused) and not isinstance(result, PROMPT_REFUSALS):
                    raise result
                results.append(result)
        return results


def _get_stop_strings(options: Options) -> tuple[str, ...]:
    until = options.get("until") or []
    return tuple(filter(None, [until] if isinstance(until, str) else until))


def _is_truncated_in_reasoning(completion: Completion) -> bool:
    """Return whether max_tokens ended `completion` before its answer began.

    Some services hide reasoning, leaving an empty reply.
    """
    return not completion.finish.complete and (bool(completion.reasoning) or not format_answer(completion.message))


def _extract_answer(completion: Completion, stops: tuple[str, ...]) -> str:
    text = format_answer(completion.message)
    if ends := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(ends)]
    return text if completion.finish.complete else TruncatedText(text)
