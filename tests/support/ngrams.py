"""Corpora for n-gram tests, and each smoothing method written the plain way, with dictionaries."""

import random
from collections import Counter
from functools import cache

from hypothesis import strategies as st

PROSE = """Mr. Brown opened the door. "Why is he so confident?" she asked. He is so confident
that the dog will come home. They took their dog to the park, and it ran there too.

The cat is bigger than the dog. The dog is smaller than the cat. Then the cat slept.
She told her confidant a secret. The weather was warm, and they went over there.
"""

corpora = st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=6), min_size=1, max_size=12)


def as_text(sentences):
    return "\n".join(" ".join(sentence) for sentence in sentences)


def generate_zipf_sentences(count, seed=0, words=3000):
    """Random text with the skew and the repeated phrases that give Kneser-Ney valid discounts at every order."""
    rng = random.Random(seed)
    vocabulary, weights = [f"w{i}" for i in range(words)], [1 / (i + 1) for i in range(words)]
    phrases = [rng.choices(vocabulary, weights, k=rng.randint(1, 6)) for _ in range(words)]
    return [[w for phrase in rng.choices(phrases, weights, k=rng.randint(1, 4)) for w in phrase] for _ in range(count)]


def build_reference_model(sentences, order, smoothing, k=1.0):
    """A function from a word and the tuple of words before it, from <s> on, to its probability."""
    counts = Counter()
    for sentence in sentences:
        padded = ("<s>", *sentence, "</s>")
        counts.update(padded[i : i + n] for n in range(1, order + 1) for i in range(len(padded) - n + 1))
    del counts["<s>",]
    size = len({word for sentence in sentences for word in sentence} | {"</s>", "<unk>"})
    if smoothing == "kneser-ney":
        left = Counter(ngram[1:] for ngram in counts)
        counts = {g: c if len(g) == order or g[0] == "<s>" else left[g] for g, c in counts.items()}
    followers = {}
    for ngram, count in counts.items():
        followers.setdefault(ngram[:-1], Counter())[ngram[-1]] = count

    @cache
    def compute_discounts(length):
        n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
        if n[1] and n[2] and n[3]:
            amounts = [j - (j + 1) * n[1] / (n[1] + 2 * n[2]) * n[j + 1] / n[j] for j in (1, 2, 3)]
            if min(amounts) > 0:
                return [0, *amounts]
        return [0, 0.5, 1, 1.5]

    def compute_probability(word, context):
        context = context[max(len(context) - order + 1, 0) :]
        seen = followers.get(context, Counter())
        total = seen.total()
        if smoothing == "add-k":
            return (seen[word] + k) / (total + k * size)
        lower = compute_probability(word, context[1:]) if context else 1 / size
        if not total:
            return lower
        if smoothing == "mle":
            return seen[word] / total
        if smoothing == "witten-bell":
            return (seen[word] + len(seen) * lower) / (total + len(seen))
        discounts = compute_discounts(len(context) + 1)
        return (
            seen[word] - discounts[min(seen[word], 3)] + sum(discounts[min(c, 3)] for c in seen.values()) * lower
        ) / total

    return compute_probability
