"""Twenty annotators at once, against real processes."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.annotation import WORDS, evaluate_on_site, parse_ranks

TASKS, OVERLAP, TEAM = 50, 3, [f"annotator-{number}" for number in range(1, 21)]


def annotate(client, project, seed):
    """Answer until nothing is free, sometimes twice over. Returns each acknowledged ranking by its prompt."""
    rng, submitted = random.Random(seed), {}

    def call(path, **body):
        response = client.post(f"/annotate/{project}/{path}/", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    cards = call("next")["cards"]
    while cards:
        card = cards.pop(0)
        order, texts = " > ".join(rng.sample(WORDS[:4], 4)), [response["text"] for response in card["responses"]]
        for _ in range(1 + (rng.random() < 0.2)):
            reply = call(
                f"{card['id']}/answer", answer={"ranks": parse_ranks(texts, order)}, have=[c["id"] for c in cards]
            )
            cards += reply["cards"]
        assert card["context"][0]["text"] not in submitted
        submitted[card["context"][0]["text"]] = dict(zip(texts, parse_ranks(texts, order), strict=True))
    return submitted


def test_twenty_annotators_never_exceed_the_overlap_or_lose_a_ranking(site):
    site.sign_in(*TEAM)
    project = evaluate_on_site(site, f"make_project({TASKS}, name='Twenty at once', overlap={OVERLAP}).pk")
    clients = [site.create_http_client(name) for name in TEAM]
    with ThreadPoolExecutor(len(TEAM)) as pool:
        submitted = list(pool.map(annotate, clients, [project] * len(TEAM), range(len(TEAM))))
    for client in clients:
        client.close()

    stored = evaluate_on_site(site, f"list_stored_answers({project})")
    assert list(Counter(answer["prompt"] for answer in stored).values()) == [OVERLAP] * TASKS
    assert {answer["status"] for answer in stored} == {"answered"}
    assert {(answer["by"], answer["prompt"]): answer["ranks"] for answer in stored} == {
        (name, prompt): ranking
        for name, rankings in zip(TEAM, submitted, strict=True)
        for prompt, ranking in rankings.items()
    }
