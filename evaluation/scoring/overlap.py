"""ROUGE, BLEU and chrF, on a scale of 0 to 1."""

from collections.abc import Sequence
from itertools import zip_longest
from types import SimpleNamespace

from sacrebleu.metrics import BLEU, CHRF

from evaluation.scoring.text import split_words


def compute_chrf(answer: str, references: Sequence[str]) -> float:
    return CHRF().sentence_score(answer, references).score / 100


def compute_rouge(answer: str, references: Sequence[str]) -> dict[str, float]:
    """F-measures against the best reference."""
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    # Its own tokenizer gives the same words for ASCII, but drops every other letter.
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=split_words))
    return {name: float(score.fmeasure) for name, score in scorer.score_multi(references, answer).items()}


def compute_corpus_scores(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """BLEU and chrF as they are published: over counts pooled from all items."""
    streams = list(zip_longest(*references))
    return {
        "corpus_bleu": BLEU().corpus_score(answers, streams).score / 100,
        "corpus_chrf": CHRF().corpus_score(answers, streams).score / 100,
    }
