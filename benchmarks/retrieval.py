"""Retrieval from a collection, through the commands' own code and a real engine.

python -m benchmarks.retrieval recall SQUAD.json --encoder MODEL         # recall at three passages; indexing speed
python -m benchmarks.retrieval fill BOOK... --encoder MODEL --home DIR   # 100,000 passages; not timed
python -m benchmarks.retrieval latency BOOK... --home DIR                # searches over those

`recall --peer PYTHON` also times sentence-transformers, in that interpreter, on the same passages.
DATABASE_URL selects PostgreSQL.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PEER_SCRIPT = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model, texts = SentenceTransformer(sys.argv[1], device="cpu"), json.load(sys.stdin)
model.encode(texts[:4])
seconds = []
for batch_size in 8, 32:
    start = time.perf_counter()
    model.encode(texts, batch_size=batch_size)
    seconds.append(time.perf_counter() - start)
print(min(seconds))
"""


@contextmanager
def open_home(home: Path | None = None) -> Iterator[Path]:
    """Set up Django on `home` or a temporary one, with an engine on a thread of this process."""
    import django

    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"WHETSTONE_HOME": str(home or f"{directory}/home"), "DJANGO_SETTINGS_MODULE": "webapp.settings"}
        django.setup()
        from django.conf import settings

        from inference.server import create_app
        from tests.support.servers import serve_app
        from webapp.storage import schema

        schema.ensure_current()
        with serve_app(create_app("secret", 2**33)) as url:
            settings.ENGINE_URLS, settings.ENGINE_SECRET = [url], "secret"
            yield Path(directory)


def run_job(job: Any) -> dict[str, Any]:
    from webapp.jobs import leases
    from webapp.jobs.execution import execute

    assert leases.claim(job, "benchmark")
    job.refresh_from_db()
    execute(job)
    job.refresh_from_db()
    assert not job.error, job.error
    return job.result


def import_directory(name: str, directory: Path, encoder: str = "") -> Any:
    from webapp.documents import actions
    from webapp.documents.options import ImportOptions

    run_job(actions.start_import(ImportOptions(name=name, encoder=encoder), [directory]))
    return actions.find_collection(name)


def load_encoder(location: str) -> Any:
    from webapp.catalog.actions import register
    from webapp.documents.vectors import embed_texts

    encoder = register("encoder", "encoder", location=location)
    embed_texts(encoder.to_spec(), ["Load the model."])
    return encoder


def write_articles(articles: list[dict[str, Any]], directory: Path) -> list[tuple[str, list[str]]]:
    """Write each SQuAD article as a Markdown file. Return the answerable questions with their answers."""
    directory.mkdir()
    for article in articles:
        paragraphs = [f"# {article['title'].replace('_', ' ')}", *(entry["context"] for entry in article["paragraphs"])]
        (directory / f"{article['title']}.md").write_text("\n\n".join(paragraphs))
    cases = [case for article in articles for entry in article["paragraphs"] for case in entry["qas"]]
    return [(case["question"], [answer["text"] for answer in case["answers"]]) for case in cases if case["answers"]]


def measure_recall(arguments: argparse.Namespace, directory: Path) -> None:
    from webapp.documents.models import Passage
    from webapp.documents.search import search_passages

    cases = write_articles(
        json.loads(arguments.files[0].read_text())["data"][: arguments.articles], directory / "squad"
    )
    cases = random.Random(0).sample(cases, min(arguments.questions, len(cases)))
    for encoder in ["", load_encoder(arguments.encoder).name] if arguments.encoder else [""]:
        start = time.perf_counter()
        collection = import_directory(encoder or "text", directory / "squad", encoder)
        seconds = time.perf_counter() - start
        hit_count = 0
        for question, answers in cases:
            texts = [result.passage.text for result in search_passages(collection.pk, question, 3)]
            hit_count += any(answer in text for answer in answers for text in texts)
        print(f"{collection}: {collection.passage_count:,} passages indexed in {seconds:.2f} s", end="; ")
        print(f"answer among three for {hit_count / max(len(cases), 1):.1%} of {len(cases):,} questions", flush=True)
    if arguments.peer:
        texts = [f"{passage.heading}\n{passage.text}" for passage in Passage.objects.filter(collection=collection)]
        command = [arguments.peer, "-c", PEER_SCRIPT, arguments.encoder]
        peer_seconds = float(subprocess.check_output(command, input=json.dumps(texts), text=True))
        print(f"sentence-transformers: {peer_seconds:.2f} s, so indexing is {peer_seconds / seconds:.2f}x as fast")


def make_text_sampler(paths: list[Path], seed: int) -> Callable[[int], str]:
    words = " ".join(path.read_text("utf-8-sig") for path in paths).split()
    generator = random.Random(seed)

    def sample_text(word_count: int) -> str:
        start = generator.randrange(len(words) - word_count)
        return " ".join(words[start : start + word_count])

    return sample_text


def fill_collection(arguments: argparse.Namespace, directory: Path) -> None:
    """Passages are runs of 170 words of the books. Their embeddings are random, which changes no timing."""
    import numpy as np
    from django.db import connection

    from webapp.catalog.actions import register
    from webapp.documents import fulltext, vectors
    from webapp.documents.models import Collection, Passage

    encoder = register("encoder", "encoder", location=arguments.encoder)
    collection = Collection.objects.create(name="large", encoder=encoder, passage_count=arguments.passages)
    document = collection.documents.create(path="books.txt", status="current", passage_count=arguments.passages)
    sample_text, generator = make_text_sampler(arguments.files, 0), np.random.default_rng(0)
    for _ in range(arguments.passages // 500):
        embeddings = generator.standard_normal((500, arguments.dimensions)) / arguments.dimensions**0.5
        passages = []
        for embedding in embeddings.astype(vectors.STORED_DTYPE):
            text = sample_text(170)
            fields = {"text": text, "terms": fulltext.format_terms(text), "embedding": embedding.tobytes()}
            passages.append(Passage(collection=collection, document=document, **fields))
        Passage.objects.bulk_create(passages)
    if connection.vendor == "postgresql":
        connection.cursor().execute("VACUUM ANALYZE")


def measure_latency(arguments: argparse.Namespace, directory: Path) -> None:
    """Each query is a run of 11 words of the books."""
    from webapp.documents.models import Collection
    from webapp.documents.search import search_passages
    from webapp.documents.vectors import embed_texts

    collection, sample_text = Collection.objects.get(name="large"), make_text_sampler(arguments.files, 1)
    embed_texts(collection.encoder.to_spec(), ["Load the model."])
    milliseconds = []
    for _ in range(101):
        start = time.perf_counter()
        assert search_passages(collection.pk, sample_text(11), 3)
        milliseconds.append(1000 * (time.perf_counter() - start))
    print(f"{collection.passage_count:,} passages: first search {milliseconds.pop(0):.0f} ms", end=", ")
    print(f"then median {statistics.median(milliseconds):.0f} ms, 95th percentile {sorted(milliseconds)[94]:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {"recall": measure_recall, "fill": fill_collection, "latency": measure_latency}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--encoder", default="", help="a hub name or a directory")
    parser.add_argument("--peer", help="a Python interpreter that has sentence-transformers")
    parser.add_argument("--articles", type=int, help="only the first so many")
    parser.add_argument("--questions", type=int, default=100_000, help="a random sample of at most so many")
    parser.add_argument("--passages", type=int, default=100_000)
    parser.add_argument("--dimensions", type=int, default=384, help="of the encoder's embeddings")
    parser.add_argument("--home", type=Path)
    arguments = parser.parse_args()
    with open_home(arguments.home) as directory:
        measures[arguments.measure](arguments, directory)


if __name__ == "__main__":
    main()
