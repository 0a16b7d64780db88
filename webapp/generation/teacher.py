"""Batched requests to the teacher model, with a count of the tokens that they take."""

from collections.abc import Sequence

from inference.degeneration import is_degenerate
from inference.errors import ContextFull, Refused
from inference.messages import Message
from inference.protocol import Generate, Sampling
from webapp.catalog.models import Kind
from webapp.replies.lengths import get_default_max_tokens
from webapp.replies.rows import sanitize_text
from webapp.runtime import engine
from webapp.serving.targets import Target


class Teacher:
    def __init__(self, target: Target, owner: str) -> None:
        self.target, self.owner = target, owner
        self.prompt_tokens = self.completion_tokens = 0

    def build_request(self, messages: list[Message], *, temperature: float, max_tokens: int, seed: int) -> Generate:
        is_remote = self.target.model.kind == Kind.ENDPOINT
        if is_remote:  # Its model may spend tokens on reasoning that it does not show.
            max_tokens = max(max_tokens, get_default_max_tokens(self.target.model))
        return Generate(
            model=self.target.spec,
            prompt=messages,
            sampling=Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed),
            thinking=None if is_remote else False,
            priority="background",
            owner=self.owner,
        )

    def complete(self, requests: Sequence[Generate]) -> list[str]:
        """Return each reply's text. It is empty if the reply is truncated or degenerate, or its prompt is too long."""
        texts = []
        for result in engine.get_client().complete_many(requests, return_refusals=True):
            if isinstance(result, ContextFull):
                texts.append("")
                continue
            if isinstance(result, Refused):
                raise result
            [completion] = result
            self.prompt_tokens += completion.finish.prompt_tokens
            self.completion_tokens += completion.finish.completion_tokens
            is_usable = completion.finish.complete and not is_degenerate(completion.text)
            texts.append(sanitize_text(completion.text).strip() if is_usable else "")
        return texts
