"""Precision and recall of spelling correction, on held-out text with planted errors.

    python -m benchmarks.ngram_spelling --held-out test.txt [--llm MODEL] CORPUS...

A correction is right when its first suggestion restores the original word. Every other one counts against precision.
"""

import argparse
import math
import random
import string
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from inference import ngram
from inference.ngram.lexicon import CONFUSED, WORD
from inference.ngram.queries import Correct, Correction
from inference.ngram.spelling import SpellingCorrector
from inference.protocol import ModelSource, ModelSpec

KINDS = ("non-word", "real word by a slip", "confused word")
Errors = dict[int, tuple[str, str]]  # where an error stands -> its kind and the original word


def make_typo(word: str, rng: random.Random) -> str:
    """One edit, with place, kind and letter all uniform, so that it owes nothing to the corrector's costs."""
    i, letter = rng.randrange(len(word) - 1), rng.choice(string.ascii_lowercase)
    first, second = word[i : i + 2]
    middle = rng.choice([first, second + first, first + letter + second, rng.choice([letter + second, first + letter])])
    return word[:i] + middle + word[i + 2 :]


def insert_errors(text: str, corrector: SpellingCorrector, rate: float, rng: random.Random) -> tuple[str, Errors]:
    changed, errors, stop = "", {}, 0
    for match in WORD.finditer(text):
        word = match[0]
        if len(word) < 2 or not word.islower() or rng.random() >= rate:
            continue
        confused = word in CONFUSED and rng.random() < 0.5
        typed = rng.choice(sorted(CONFUSED[word])) if confused else make_typo(word, rng)
        if typed != word and WORD.fullmatch(typed):
            changed += text[stop : match.start()]
            errors[len(changed)] = KINDS[2 if confused else typed in corrector.lexicon], word
            changed, stop = changed + typed, match.end()
    return changed + text[stop:], errors


def format_proportion(right: int, total: int) -> str:
    p = right / max(total, 1)
    return f"{p:.1%} ± {196 * math.sqrt(p * (1 - p) / max(total, 1)):.1f} ({right:,} of {total:,})"


def report(name: str, correct: Callable[[str], list[Correction]], paragraphs: list[tuple[str, Errors]]) -> None:
    counts: Counter[object] = Counter()
    start = time.perf_counter()
    for text, errors in paragraphs:
        counts.update(kind for kind, _ in errors.values())
        counts["words"] += len(text.split())
        for correction in correct(text):
            kind, original = errors.get(correction.start, ("", ""))
            right = correction.suggestions[0][0] == original
            counts.update(["made", ("right", right), (kind, right)])
    print(f"{name}: {counts['words']:,} words, {counts['words'] / (time.perf_counter() - start):,.0f} a second")
    print(f"  Precision: {format_proportion(counts['right', True], counts['made'])}")
    for label, kinds in ("all", KINDS), *((kind, [kind]) for kind in KINDS):
        corrected, planted = sum(counts[kind, True] for kind in kinds), sum(counts[kind] for kind in kinds)
        print(f"  Recall, {label}: {format_proportion(corrected, planted)}")
    print(f"  Correct words that were changed: {format_proportion(counts['', False], counts['words'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="+")
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--rate", type=float, default=0.05, help="the share of words that get an error")
    parser.add_argument("--paragraphs", type=int, help="a random sample of this many")
    parser.add_argument("--llm", help="also correct the same text with this model from the hub, at int8")
    args = parser.parse_args()
    corrector, rng = SpellingCorrector(ngram.train(map(ngram.read_text, args.corpus))), random.Random(0)
    texts = [" ".join(text.split()) for text in ngram.read_text(args.held_out).split("\n\n") if text.strip()]
    paragraphs = [
        insert_errors(text, corrector, args.rate, rng) for text in rng.sample(texts, args.paragraphs or len(texts))
    ]
    report("3-gram", corrector.correct, paragraphs)
    if args.llm:
        from inference.llm.backend import load

        spec = ModelSpec(name=args.llm, kind="causal", source=ModelSource(location=args.llm), quantize="int8")
        with closing(load(spec)) as llm:
            report(args.llm, lambda text: llm.correct(Correct(model=spec, text=text)), paragraphs)


if __name__ == "__main__":
    main()
