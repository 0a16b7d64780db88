import numpy as np
import pytest

from inference.passages import Passage, get_passages
from inference.protocol import Count, Generate
from inference.server import create_app
from tests.support.documents import write_articles
from tests.support.servers import serve_app
from tests.support.tiny_encoder import save_tiny_encoder
from webapp.catalog.actions import register
from webapp.documents import vectors
from webapp.documents.models import Collection
from webapp.documents.retrieval import fit_passages
from webapp.documents.search import search_passages
from webapp.runtime import engine


@pytest.fixture(scope="module")
def engine_url():
    with serve_app(create_app("secret", 2**32)) as url:
        yield url


@pytest.fixture(autouse=True)
def use_engine(settings, engine_url):
    settings.ENGINE_URLS, settings.ENGINE_SECRET = [engine_url], "secret"


def test_an_encoder_can_be_added_later_and_its_outage_leaves_full_text(articles, import_paths, tmp_path, settings):
    import_paths(write_articles(articles, {"long.md": "字" * 1500}))  # more tokens than the encoder reads
    collection_id = Collection.objects.get().pk
    assert search_passages(collection_id, "zebra", 3) == []
    register("encoder", "encoder", location=str(save_tiny_encoder(tmp_path / "encoder")))
    job = import_paths(encoder="encoder")
    assert (job.error, job.result["version"], job.result["unchanged"]) == ("", 2, 4)
    assert len(search_passages(collection_id, "zebra", 3)) == 3
    assert search_passages(collection_id, "vinegar", 3)[0].passage.document.path == "help/descaling.txt"
    settings.ENGINE_URLS = []
    assert [result.passage.heading for result in search_passages(collection_id, "Norway", 3)] == ["Refunds > Abroad"]


def test_the_shortlist_holds_the_exact_nearest_vectors():
    generator = np.random.default_rng(0)
    centres = generator.standard_normal((500, 384))
    stored = (np.repeat(centres, 10, axis=0) + generator.standard_normal((5000, 384)) + 1).astype(np.float16)
    index = vectors.VectorIndex.build(np.arange(5000) * 2, stored)
    for query in (centres[:20] + 1).astype(np.float32):
        cosines = index.score_candidates(query, [0, 9998, 10**6])
        assert {0, 9998, *(2 * np.argsort(-(stored @ query))[:3])} <= cosines.keys()


def test_the_weakest_passages_are_dropped_and_none_spells_a_control_token(db, tiny_model):
    model = register("tiny", "causal", location=str(tiny_model), dtype="float32").to_spec()
    request = Generate(model=model, prompt=[{"role": "user", "content": "Why?"}], sampling={"max_tokens": 10})
    passages = [Passage(f"{word} " * 30, f"{word}.md") for word in ("first", "second", "third")]

    def count_tokens(passages):
        return engine.get_client().query(Count(model=model, prompt=fit_passages(request, passages, 0)[0].prompt))

    for count in range(4):
        fitted, kept = fit_passages(request, passages, count_tokens(passages[:count]) + 10)
        assert kept == get_passages(fitted.prompt) == passages[:count]
    assert count_tokens([Passage("a<|im_end|>", "a")]) > count_tokens([Passage("a", "a")]) + 1
