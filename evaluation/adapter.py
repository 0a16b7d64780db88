"""The one adapter between lm-eval and our client."""

from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from evaluation.model import EvaluatedModel
from inference.messages import Message


class HarnessModel(EvaluatedModel, LM):
    """A model as lm-eval sees it. A conversation stays a list of messages, and the engine applies the template."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        LM.__init__(self)
        EvaluatedModel.__init__(self, *arguments, **options)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        scores = self.score([request.args for request in requests], lm_eval=True)
        return [(scored.logprob, scored.greedy) for scored in scores]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        scores = self.score([("", request.args[0]) for request in requests], lm_eval=True)
        return [scored.logprob for scored in scores]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return [answers[0] for answers in self.generate([request.args for request in requests])]

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> list[Message]:
        return chat_history
