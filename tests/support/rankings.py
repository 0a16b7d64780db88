"""Rankings of random strings by a simulated preference for digits, which Improve can teach a tiny model."""

import random
import string

from tests.support.tiny import save_tiny_model
from tests.support.tuning import make_prompt
from training.records import Record, Response


def save_trainable_model(directory):
    """With the usual small weights, the frozen output layer could not make any token much likelier than the rest."""
    return save_tiny_model(directory, initializer_range=0.05)


def count_digits(text):
    return sum(map(str.isdigit, text))


def make_rankings(count=24, preference=count_digits, seed=0):
    draw = random.Random(seed)

    def make_answer():
        share = draw.random() * 0.6
        return "".join(draw.choice(string.digits if draw.random() < share else string.ascii_letters) for _ in range(14))

    groups = [[make_answer() for _ in range(4)] for _ in range(count)]
    scores = {text: preference(text) if preference else draw.random() for group in groups for text in group}
    return [
        Record(
            make_prompt(f"Item {seed} {number}?"),
            [Response(t, sum(scores[o] > scores[t] for o in group)) for t in group],
        )
        for number, group in enumerate(groups)
    ]
