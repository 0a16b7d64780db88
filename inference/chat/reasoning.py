"""How each family of models marks its reasoning."""

import re
from dataclasses import dataclass, replace
from typing import Literal

# Where a prompt leaves the model: free to begin a thought, inside one, or past it.
Prefill = Literal["none", "open", "closed"]


@dataclass(frozen=True)
class ReasoningSyntax:
    """The marks are given with the white space that is written around them. Reading ignores that white space."""

    open: str
    close: str
    # Some families write a turn as several messages, each with a header: `close` ends any of them, `resume` begins the
    # next, and one of `answer_headers` says that it is meant for the user. The first of those is the one to write.
    resume: str = ""
    answer_headers: tuple[str, ...] = ()

    def write(self, reasoning: str) -> str:
        return self.open + reasoning + self.close + self.resume

    def prefill(self, prompt: str) -> Prefill:
        end = prompt.rstrip()
        if end.endswith(self.open.strip()):
            return "open"
        closed = self.write("") if self.resume else self.close  # With `resume`, `close` ends a user's message too.
        return "closed" if end.endswith(closed.strip()) else "none"

    def strip_empty_block(self, text: str) -> str:
        """Templates write a reply that has no reasoning with both marks, the closing one alone, or neither."""
        opening, closing = re.escape(self.open.strip()), re.escape(self.close.strip())
        return re.sub(rf"\A\s*({opening})?\s*{closing}\s*", "", text)

    def match_spacing(self, rendered: str, reasoning: str) -> "ReasoningSyntax":
        """With the white space that a template put around `reasoning`."""
        opening, closing = re.escape(self.open.strip()), re.escape(self.close.strip())
        match = re.search(rf"({opening}\s*){reasoning}(\s*{closing}\s*)", rendered)
        return replace(self, open=match[1], close=match[2]) if match and not self.resume else self


THINK_TAGS = ReasoningSyntax("<think>\n", "\n</think>\n\n")

# A piece of text that only this family's templates hold -> its syntax. All others use THINK_TAGS.
_BY_SIGNATURE = {
    "<|channel|>": ReasoningSyntax(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    "to=self": ReasoningSyntax(  # Muse
        " to=self<|message|>", "<|eom|>", "<|start|>assistant", (" to=user<|message|>", " to=commentary<|message|>")
    ),
    "<|content_thinking|>": ReasoningSyntax(  # Inkling
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", ("<|content_text|>",)
    ),
    "<|channel>": ReasoningSyntax("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    "[THINK]": ReasoningSyntax("[THINK]", "[/THINK]"),  # Mistral
}


def detect_reasoning_syntax(template: str) -> ReasoningSyntax:
    return next((syntax for signature, syntax in _BY_SIGNATURE.items() if signature in template), THINK_TAGS)
