"""Constrained decoding with llguidance: which tokens a grammar allows next, and which it forces."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from inference.errors import Busy, Refused

MAX_FORCED = 128  # tokens in one step
SLOW_STEP_SECONDS = 0.02  # An ordinary step of a grammar takes under a millisecond.
SLOW_BURST_SECONDS = 0.5
SLOW_SHARE = 0.25
# Each optional property of an object takes four items in a row. Half the default states are built in half the time.
_LIMITS = LLParserLimits(max_items_in_row=8000, max_lexer_states=125_000, verbose_errors=False)


def build_grammar_tokenizer(tokenizer: Any, stop_ids: Collection[int], end_of_turn: int) -> LLTokenizer:
    """The vocabulary as llguidance walks it. Building it takes up to a second."""
    ends = [end_of_turn, *(token for token in stop_ids if token != end_of_turn and token < len(tokenizer))]
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=ends)


class GrammarBudget:
    """One owner's allowance of slow grammar steps, which run on the scheduler's thread while everybody waits.

    It is a leaky bucket: SLOW_BURST_SECONDS at once, and SLOW_SHARE of the time in the long run.
    """

    def __init__(self) -> None:
        self._empty_at = 0.0

    @contextmanager
    def measure_step(self) -> Iterator[None]:
        if (self._empty_at - time.monotonic()) * SLOW_SHARE > SLOW_BURST_SECONDS:
            raise Busy("Your JSON schemas take too long to enforce. Simplify them, or ask for fewer answers at once.")
        start = time.thread_time()
        yield
        if (seconds := time.thread_time() - start) > SLOW_STEP_SECONDS:
            self._empty_at = max(self._empty_at, time.monotonic()) + seconds / SLOW_SHARE


class Constraint:
    """One sample's place in a grammar. A stop token is allowed exactly where the grammar may end."""

    def __init__(self, matcher: LLMatcher, end_of_turn: int, budget: GrammarBudget) -> None:
        self._matcher, self._end_of_turn, self._budget = matcher, end_of_turn, budget
        self._check()

    @classmethod
    def compile(cls, tokenizer: LLTokenizer, grammar: str, budget: GrammarBudget) -> "Constraint":
        return cls(LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS), tokenizer.eos_token, budget)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._end_of_turn, self._budget)

    def compute_allowed_tokens(self, vocabulary: int) -> np.ndarray:
        with self._budget.measure_step():
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")[:vocabulary].view(bool))

    def trim_to_valid_prefix(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def advance(self, token: int) -> None:
        with self._budget.measure_step():
            self._matcher.consume_token(token)
        self._check()

    def consume_forced_tokens(self, max_tokens: int) -> list[int]:
        """Advance over up to `max_tokens` tokens that the grammar forces, and return them. The grammar's end forces a
        stop token.

        A grammar's end forces a stop token.
        """
        with self._budget.measure_step():
            if tokens := self._matcher.compute_ff_tokens()[: min(max_tokens, MAX_FORCED)]:
                self._matcher.consume_tokens(tokens)
        self._check()
        return [*tokens, self._end_of_turn][:max_tokens] if self._matcher.is_stopped() else tokens

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = re.sub(r"\Aat \d+\(\d+\): ", "", self._matcher.get_error()).partition("\n")[0]
            raise Refused(f"The JSON schema cannot be enforced: {cause[:300]}")
