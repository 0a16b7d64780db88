"""The likelihood of texts, tokenized and windowed as lm-eval does it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from inference.backend import raise_if_disconnected
from inference.llm.chat_format import ChatFormat, count_common_prefix
from inference.llm.detokenizer import Detokenizer
from inference.llm.documents import get_lm_eval_start_id
from inference.messages import Message, make_assistant_message
from inference.protocol import Continuation, Score, Scored, Token
from inference.sampling import find_top_indices, log_probabilities

# Token ids, the first position whose logits are requested, and a callback that gets (position, logits) from there on.
ScoringInput = tuple[list[int], int, Callable[[int, np.ndarray], None]]


@dataclass
class Window:
    """Tokens that are predicted at the last positions of one input."""

    targets: list[int]
    detokenizer: Detokenizer | None  # None: the tokens are not reported one by one
    logprob: float = 0.0
    greedy: bool = True
    tokens: list[Token] = field(default_factory=list)

    def record(self, position: int, logprob: float, greedy: bool, top: Sequence[tuple[int, float]] = ()) -> None:
        """Record the target at `position`. Call it for each in turn."""
        self.logprob += logprob
        self.greedy &= greedy
        if self.detokenizer:
            alternatives = [(self.detokenizer.peek(other), value) for other, value in top]
            self.tokens.append(Token(self.detokenizer.add(self.targets[position]), logprob, alternatives))


class Scoring:
    """The inputs that a query needs. Items with the same one, such as one-token choices, share it."""

    def __init__(self, query: Score, chat: ChatFormat, context_length: int) -> None:
        self._query, self._chat = query, chat
        self._opening = lru_cache(maxsize=8)(partial(chat.encode_text, opening=True))
        self._inputs: dict[tuple[int, ...], list[Window]] = {}
        self._items = [list(self._create_windows(*self._split(item), context_length)) for item in query.items]

    def get_inputs(self) -> list[ScoringInput]:
        """For a runner that gives logits. Sorted, so that those with a common start find it still in the KV cache."""
        return [
            (
                list(ids),
                len(ids) - max(len(window.targets) for window in windows),
                partial(self._record_logits, windows, len(ids)),
            )
            for ids, windows in sorted(self._inputs.items(), key=lambda entry: entry[0])
        ]

    def iter_windows(self) -> Iterator[tuple[list[int], list[int], Callable[..., None]]]:
        """For a runner that returns log-probabilities: yield the input (without the last target), the targets and
        `Window.record`.
        """
        for ids, windows in self._inputs.items():
            for window in windows:
                yield list(ids), window.targets, window.record

    def collect_results(self) -> list[Scored]:
        return [
            Scored(
                logprob=sum(window.logprob for window in windows),
                greedy=all(window.greedy for window in windows),
                length=sum(len(window.targets) for window in windows),
                tokens=[token for window in windows for token in window.tokens],
            )
            for windows in self._items
        ]

    def _split(self, item: Continuation) -> tuple[list[int], list[int]]:
        """The ids of the context, and those that are scored."""
        raise_if_disconnected()
        context, chat = item.context, self._chat
        if isinstance(context, str):
            return self._split_text(context, item.text)
        if not context or context[-1]["role"] != "assistant":
            return self._split_reply(context, item)
        partial_reply = context[-1]["content"]
        opened = [*context[:-1], context[-1] | {"content": partial_reply.rstrip()}]
        return chat.encode_prompt(opened, True, chat.get_template_options(opened, item.tools)), self._split_text(
            partial_reply, item.text
        )[1]

    def _split_reply(self, context: list[Message], item: Continuation) -> tuple[list[int], list[int]]:
        """The thought, even an empty one that the template writes, is context for the answer."""
        chat, reply = self._chat, make_assistant_message(item.text, item.reasoning, item.tool_calls)
        options = chat.get_template_options([reply], item.tools)
        prompt, ids = chat.encode_prompt(context, options=options), chat.encode_response(context, reply, False, options)
        start = 0
        if item.reasoning or (chat.has_template and chat.jinja.reasons):
            others = (
                chat.encode_response(context, make_assistant_message(text, item.reasoning), False, options)
                for text in "A7"
            )
            start = min(count_common_prefix(ids, other) for other in others)
        return prompt + ids[:start], ids[start:]

    def _split_text(self, context: str, text: str) -> tuple[list[int], list[int]]:
        """Space at the end of the context belongs to the text's first word."""
        full_text, context = context + text, context.rstrip()
        if not context:
            start = get_lm_eval_start_id(self._chat.tokenizer) if self._query.lm_eval else self._chat.start_id
            return [start], self._chat.encode_text(full_text)
        before = self._opening(context)
        # The text may vanish into the context's last token, and would then seem certain.
        return before, self._opening(full_text)[len(before) :] or self._chat.encode_text(full_text[len(context) :])

    def _create_windows(self, context: list[int], text: list[int], size: int) -> Iterator[Window]:
        tokens = context + text
        for start in range(len(context), len(tokens), size):
            end = min(start + size, len(tokens))
            detokenizer = None if self._query.logprobs is None else Detokenizer(self._chat.tokenizer, tokens[:start])
            window = Window(tokens[start:end], detokenizer)
            self._inputs.setdefault(tuple(tokens[max(0, end - 1 - size) : end - 1]), []).append(window)
            yield window

    def _record_logits(self, windows: list[Window], length: int, position: int, logits: np.ndarray) -> None:
        logprobs, best = log_probabilities(logits), int(logits.argmax())
        top = [(other, float(logprobs[other])) for other in find_top_indices(logprobs, self._query.logprobs or 0)]
        for window in windows:
            if (index := position - length + len(window.targets)) >= 0:
                target = window.targets[index]
                window.record(index, float(logprobs[target]), target == best, top)
