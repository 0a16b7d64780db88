import math
from bisect import bisect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from inference.errors import Refused
from inference.perplexity import PerplexityResult
from webapp.lab.tools.base import LabTool, LinesField, TextField

if TYPE_CHECKING:
    from inference.ngram.queries import Explained

SHADES = (2, 5, 8, 11, 14)  # bits at which a token's colour deepens
MAX_LLM_CHARACTERS = 5000


@dataclass
class TokenView:
    token: "Explained"

    @property
    def bits(self) -> float:
        return abs(self.token.logprob) / math.log(2)

    @property
    def probability(self) -> float:
        return math.exp(self.token.logprob)

    @property
    def shade(self) -> int:
        return bisect(SHADES, self.bits)

    @property
    def word(self) -> str:
        """White space that is a token of its own has to be visible."""
        return self.token.text.strip() or self.token.text.replace("\n", "↵").replace(" ", "␣")


@dataclass
class Sentence:
    text: str
    tokens: list[TokenView]
    share: float = 0

    @property
    def logprob(self) -> float:
        return sum(view.token.logprob + view.token.spelling for view in self.tokens)

    @property
    def bits(self) -> float:
        return abs(self.logprob) / math.log(2)

    @property
    def bits_per_byte(self) -> float:
        return self.bits / len(self.text.encode())

    @property
    def probability(self) -> tuple[float, int]:
        """As a mantissa and a power of ten, since a long text's is too small for a float."""
        exponent, fraction = divmod(self.logprob / math.log(10), 1)
        return 10**fraction, int(exponent)

    @property
    def unknown(self) -> list[str]:
        return [view.word for view in self.tokens if view.token.spelling]

    @property
    def unseen(self) -> str:
        return next((view.token.ngram for view in self.tokens if view.bits == math.inf), "")


class ScoringTool(LabTool):
    async def score_sentences(self, texts: list[str]) -> list[Sentence]:
        from inference.ngram.queries import Explain, Explained
        from inference.protocol import Continuation, Score

        if self.is_ngram:
            explained = await self.query_model(Explain, texts=texts)
        else:
            items = [Continuation(text=text) for text in texts]
            scores = await self.query_model(Score, items=items, logprobs=0, priority="chat")
            explained = [[Explained(token.text, token.logprob) for token in scored.tokens] for scored in scores]
        return [Sentence(text, list(map(TokenView, tokens))) for text, tokens in zip(texts, explained, strict=True)]


class ProbabilityTool(ScoringTool):
    slug, label = "probability", "Probability"
    about = "A text's probability is the product of its tokens'. Each bit of surprisal halves it."

    text = TextField("Text", "If the object is not a sequence, an elephant is raised.")

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        [sentence] = await self.score_sentences([values["text"]])
        return {"sentence": sentence, "shades": SHADES}


class RankingTool(ScoringTool):
    slug, label = "ranking", "Ranking"
    about = "Which wording is likeliest? This is how a language model chooses between translations or transcripts."

    candidates = LinesField(
        "Candidates",
        "The function a new value returns.",
        "The function returns a new value.",
        "The function returns a value new.",
    )

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        ranked = sorted(await self.score_sentences(values["candidates"]), key=lambda sentence: sentence.bits)
        possible = [sentence for sentence in ranked if sentence.bits < math.inf]
        weights = [2 ** (ranked[0].bits - sentence.bits) for sentence in possible]
        for sentence, weight in zip(possible, weights, strict=True):
            sentence.share = weight / sum(weights)
        return {"ranked": ranked}


class PerplexityTool(LabTool):
    slug, label = "perplexity", "Perplexity"
    about = "How well the model predicts a text that it was not trained on. Lower is better."

    text = TextField(
        "Held-out text",
        "A name refers to an object. When the last reference to an object is gone, its memory can be used again.",
        rows=7,
        limit=500_000,
    )

    async def compute_result(self, **values: Any) -> dict[str, Any]:
        from inference.ngram.queries import Evaluate
        from inference.protocol import Continuation, Score

        text = values["text"]
        if self.is_ngram:
            return {"result": await self.query_model(Evaluate, text=text)}
        if len(text) > MAX_LLM_CHARACTERS:
            raise Refused(
                f"An LLM scores up to {MAX_LLM_CHARACTERS:,} characters here. An admin can measure a whole file."
            )
        [scored] = await self.query_model(Score, items=[Continuation(text=text)])
        return {"result": PerplexityResult.from_logprob(scored.logprob, scored.length, len(text.encode()))}
