"""Log-probabilities of given tokens from vLLM, in requests that can use its prefix cache.

A request with `prompt_logprobs` computes its whole prompt again. So a short continuation, such as a choice or a
judge's verdict, is scored one position at a time with `logprob_token_ids`, and choices that share a position share
one request.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

MAX_LOGPROB_TOKEN_IDS = 128  # vLLM's limit for one request
Logprobs = dict[int, float]  # by token id
Call = tuple[list[int], dict[str, Any], Callable[[dict[str, Any]], None]]  # a prompt, options, and a callback


@dataclass
class _Window:
    targets: list[int]
    record: Callable[..., None]
    rows: list[Logprobs] = field(default_factory=list)  # for each target: it, the likeliest token, and alternatives


class ScoreRequests:
    """Send each of `calls`, then call `record_results`."""

    def __init__(
        self,
        windows: Iterable[tuple[list[int], list[int], Callable[..., None]]],
        alternatives: int,
        tokens_per_request: int,
    ) -> None:
        """`windows` is `Scoring.iter_windows()`. One more request costs as much as `tokens_per_request` of a prompt."""
        self.calls: list[Call] = []
        self._alternatives = alternatives
        self._windows: list[_Window] = []
        targets_by_prefix: dict[tuple[int, ...], set[int]] = {}
        rows_by_prefix: dict[tuple[int, ...], Logprobs] = {}
        for ids, targets, record in windows:
            window = _Window(targets, record)
            self._windows.append(window)
            if alternatives or (len(targets) - 1) * tokens_per_request > len(ids) - len(targets):
                options: dict[str, Any] = {"prompt_logprobs": max(1, alternatives)}
                self.calls.append(([*ids, targets[-1]], options, partial(_store_prompt_rows, window)))
                continue
            for length, target in enumerate(targets, len(ids) - len(targets) + 1):
                prefix = tuple(ids[:length])
                targets_by_prefix.setdefault(prefix, set()).add(target)
                window.rows.append(rows_by_prefix.setdefault(prefix, {}))
        for prefix, target_set in sorted(targets_by_prefix.items()):
            token_ids = sorted(target_set)
            for start in range(0, len(token_ids), MAX_LOGPROB_TOKEN_IDS):
                options = {"logprobs": 0, "logprob_token_ids": token_ids[start : start + MAX_LOGPROB_TOKEN_IDS]}
                self.calls.append((list(prefix), options, partial(_store_generated_row, rows_by_prefix[prefix])))

    def record_results(self) -> None:
        for window in self._windows:
            for position, (target, row) in enumerate(zip(window.targets, window.rows, strict=True)):
                is_greedy = row[target] >= max(row.values())
                window.record(position, row[target], is_greedy, select_top_logprobs(row, self._alternatives))


def _store_prompt_rows(window: _Window, choice: dict[str, Any]) -> None:
    window.rows = parse_prompt_logprobs(choice, len(window.targets))


def _store_generated_row(row: Logprobs, choice: dict[str, Any]) -> None:
    """The request is greedy, so the response holds the likeliest token beside the requested ones."""
    row.update(parse_generated_logprobs(choice)[0])


def parse_generated_logprobs(choice: dict[str, Any]) -> list[Logprobs]:
    rows = (choice.get("logprobs") or {}).get("top_logprobs", ())
    return [{int(token.removeprefix("token_id:")): value for token, value in row.items()} for row in rows]


def parse_prompt_logprobs(choice: dict[str, Any], count: int) -> list[Logprobs]:
    """Return a row for each of the prompt's last `count` tokens."""
    rows = choice["prompt_logprobs"][-count:] if count else ()
    return [{int(token): entry["logprob"] for token, entry in row.items()} for row in rows]


def select_top_logprobs(row: Logprobs, count: int) -> list[tuple[int, float]]:
    return sorted(row.items(), key=lambda entry: -entry[1])[:count]
