"""The two kinds of work that the scheduler interleaves: generating tokens after a prompt, and scoring given ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

import numpy as np

from inference.llm.adapters import Adapter
from inference.llm.constraints import Constraint
from inference.llm.drafts import Drafter
from inference.llm.runners.base import Output
from inference.protocol import Priority, Sampling
from inference.sampling import Draw, SampledToken, Sampler


class Sequence(ABC):
    def __init__(
        self, tokens: list[int], next_logit_position: int, adapter: Adapter | None, priority: Priority, owner: str = ""
    ) -> None:
        self.tokens = tokens
        self.next_logit_position = next_logit_position  # the first position whose logits are still needed
        self.adapter = adapter
        self.background = priority == "background"
        self.owner = owner
        self.done = False  # Any thread may set this, to cancel.
        self.on_error: Callable[[Exception], None] = _raise
        self.computed = 0  # tokens whose keys and values are cached; the scheduler moves this and `next_logit_position`

    @property
    def adapter_identity(self) -> str:
        return self.adapter.identity if self.adapter else ""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def predict_draft(self, threshold: float) -> list[int]:
        """Guesses at the tokens that it will append."""
        return []

    def plan_draws(self, count: int) -> list[Draw]:
        """Return the draws for its next `count` outputs, or none if it needs their logits on the host."""
        return []

    @abstractmethod
    def consume_output(self, output: Output) -> None:
        """Use the model's output at `next_logit_position`."""


class GenerationSequence(Sequence):
    """Samples each token from the model itself. A draft only decides which logits are ready, not the output.

    With `jump_forward`, the tokens that a constraint forces are appended at once, and computed in one step. With
    `needs_logits`, `on_token` always gets the logits, and never a `SampledToken`.
    """

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        random: np.random.Generator,
        stop_ids: Collection[int],
        context_length: int,
        adapter: Adapter | None = None,
        priority: Priority = "chat",
        owner: str = "",
        constraint: Constraint | None = None,
        jump_forward: bool = True,
        needs_logits: bool = False,
    ) -> None:
        super().__init__(list(prompt), len(prompt) - 1, adapter, priority, owner)
        self.prompt_length = len(prompt)
        self.on_token: Callable[[GenerationSequence, Output], None] | None = None  # after each `consume_output`
        self.stopped = False  # by a stop token, which is the last of `tokens`
        self._sampler, self._stop_ids = Sampler(sampling, random, prompt), stop_ids
        self._limit = min(len(prompt) + sampling.max_tokens, context_length)
        self._drafter = Drafter(self.tokens)
        self._constraint, self._jump_forward = constraint, jump_forward
        self._samples_on_host = needs_logits or constraint is not None or self._sampler.adjusts_logits
        if constraint and jump_forward:  # What the reply must begin with is read with the prompt.
            for token in constraint.consume_forced_tokens(self._limit - len(prompt) - 1):
                if token not in stop_ids:
                    self._append(token)
                    self.next_logit_position += 1

    def predict_draft(self, threshold: float) -> list[int]:
        draft = self._drafter.predict_tokens(threshold)[: self._limit - len(self.tokens) - 1]
        return self._constraint.trim_to_valid_prefix(draft) if self._constraint and draft else draft

    def plan_draws(self, count: int) -> list[Draw]:
        return [] if self._samples_on_host else self._sampler.plan_draws(count)

    def consume_output(self, output: Output) -> None:
        constraint = self._constraint
        if isinstance(output, SampledToken):
            token = self._sampler.accept(output)
        else:
            token = self._sampler.choose(output, constraint.compute_allowed_tokens(len(output)) if constraint else None)
        self._drafter.record_token(token)
        self._append(token)
        if constraint and not self.done:
            constraint.advance(token)
            for forced in (
                constraint.consume_forced_tokens(self._limit - len(self.tokens)) if self._jump_forward else ()
            ):
                self._append(forced)
        if self.on_token:
            self.on_token(self, output)

    def _append(self, token: int) -> None:
        self._sampler.record_token(token)
        self.tokens.append(token)
        self.stopped = token in self._stop_ids
        if self.stopped or len(self.tokens) >= self._limit:
            self.done = True


class ScoringSequence(Sequence):
    """Passes the logits of each position from `next_logit_position` on to `on_logits`."""

    def __init__(
        self,
        tokens: list[int],
        next_logit_position: int,
        on_logits: Callable[[int, np.ndarray], None],
        adapter: Adapter | None = None,
        priority: Priority = "background",
        owner: str = "",
    ) -> None:
        super().__init__(tokens, next_logit_position, adapter, priority, owner)
        self._on_logits = on_logits
        self.on_end: Callable[[], None] = lambda: None

    def consume_output(self, output: Output) -> None:
        assert isinstance(output, np.ndarray)  # It plans no draws.
        self._on_logits(self.next_logit_position, output)
        if self.next_logit_position == len(self.tokens) - 1:
            self.done = True
            self.on_end()


def _raise(error: Exception) -> None:
    raise error
