"""A scripted judge for rubrics, and rankings with a known preference."""

import json
import random

from training.records import Record, Response

VOCABULARY = "order parcel account card week label store price return driver invoice address receipt warranty size"


def make_question_script(decide):
    """For a mock endpoint: answers with decide(question, material), where material maps "Reply" and so on to texts."""

    def write_reply(body):
        text, _, question = body["messages"][-1]["content"].rpartition("\n\n")  # A request for a draft has no material.
        material = {name: json.loads(value) for name, value in (line.split(": ", 1) for line in text.splitlines())}
        answer = decide(question, material)
        return answer if isinstance(answer, str) else "Yes" if answer else "No"

    return write_reply


def make_prompt(text, **meta):
    return Record([{"role": "user", "content": text}], meta=meta)


def make_rankings(count, decorate_winner, decorate_loser=str, seed=0):
    """Pairs of random sentences of random lengths, which differ systematically only by the two decorators."""
    draw = random.Random(seed)

    def write_sentence():
        return " ".join(draw.choices(VOCABULARY.split(), k=draw.randint(5, 20)))

    return [
        Record(
            [{"role": "user", "content": f"Request {seed}-{number}"}],
            [Response(decorate_winner(write_sentence())), Response(decorate_loser(write_sentence()), 1)],
        )
        for number in range(count)
    ]
