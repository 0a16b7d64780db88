"""Small records and dataset files for tests."""

import json
import random

from training.records import Record, Response
from webapp.datasets import formats


def make_user_turn(text):
    return {"role": "user", "content": text}


def make_assistant_turn(text):
    return {"role": "assistant", "content": text}


def make_system_turn(text):
    return {"role": "system", "content": text}


def make_ranking(prompt, *texts, **fields):
    """A record whose responses rank in the order given."""
    return Record([make_user_turn(prompt)], [Response(text, rank) for rank, text in enumerate(texts)], **fields)


def generate_prose(seed, words=60):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(words))


def write(path, content):
    """A list becomes JSON Lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, content=None, **options):
    """The records of a file, and its skipped rows as {row: reason}."""
    if content is not None:
        write(path, content)
    items = list(formats.read(path, formats.ImportOptions(**options)))
    records = [item.record for item in items if isinstance(item, formats.Row)]
    return records, {item.row: item.reason for item in items if isinstance(item, formats.Skipped)}
