"""The first section of docs/deploying.md on real processes, while a client calls one name and never sees an error."""

import csv
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import openai

from tests.support.deployments import send_chat
from tests.support.mock_endpoint import get_last_text
from tests.support.requirements import require_model
from tests.support.servers import wait_until
from tests.support.site import ROOT, Site

SUBJECTS = {"cards": ["debit card", "credit card"], "loans": ["car loan", "student loan"]}
TRAFFIC = [
    "My {} has a problem.",
    "Help with a {}!",
    "What does the {} cost?",
    "Cancel that {} today.",
    "I want a new {}",
]
TRAFFIC += ["Who handles each {}?", "{}: wrong fee", "Is your {} any good?"]
CASES = ["Something is off with our {}.", "Tell me about this {}, please."]


def build_tickets(templates):
    subjects = [(subject, queue) for queue, names in SUBJECTS.items() for subject in names]
    return [(template.format(subject), queue) for template, (subject, queue) in product(templates, subjects)]


def read_manual_steps():
    section = (ROOT / "docs/deploying.md").read_text().split("\n## ")[1]
    return [shlex.split(line) for line in re.findall(r"^(?:\w+=\S+ )?whetstone (.+)$", section, re.MULTILINE)]


def test_from_a_hosted_model_to_our_own_and_back(mock_endpoint, tmp_path):
    mock_endpoint.set_script("their-model", text=lambda body: "cards" if "card" in get_last_text(body) else "loans")
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *build_tickets(CASES)])
    substitutions = {"https://api.example.com/v1": mock_endpoint.url, "tickets.csv": tmp_path / "tickets.csv"}
    steps = iter([substitutions.get(word, word) for word in step] for step in read_manual_steps())
    answers, is_done = [], threading.Event()

    def run_until(*last_words):
        for step in steps:
            result = site.run_command(*step)
            if step[-len(last_words) :] == list(last_words):
                return result
        raise AssertionError(f"The manual has no step that ends with {last_words}.")

    def call_repeatedly():
        for number in count():
            if is_done.wait(0.3):
                return
            answer = send_chat(client, "Where is my debit card?", user=str(number), max_tokens=8)
            answers.append((answer.model, answer.revision, answer.choices[0].message.content))

    def wait_for_answer(model, revision):
        start = len(answers)
        wait_until(lambda: (model, revision, "cards") in answers[start:] or calling.done())

    with Site(tmp_path / "home").serve() as site, ThreadPoolExecutor(1) as pool:
        site.run_command("model", "add", "smollm2-135m", require_model())
        key = site.run_command("user", "application", "--api-key")["api_key"]
        run_until("--model", "hosted")
        client = openai.OpenAI(base_url=f"{site.url}/v1", api_key=key, max_retries=0)
        calling = pool.submit(call_repeatedly)
        try:
            for text, _ in build_tickets(TRAFFIC):
                send_chat(client, text, store=True)
            refresh = run_until("--wait")
            assert refresh["outcome"] == "offered", refresh
            live = run_until("--traffic", "1")
            assert (live["model"], live["revisions"][-1]["gate"]["passed"]) == (refresh["model"], True)
            wait_for_answer(refresh["model"], live["revision"])
            site.find_process("engine").kill()
            covered = send_chat(client)
            assert (covered.model, covered.revision) == ("hosted", live["revision"])
            assert run_until("rollback", "support")["model"] == "hosted"
            wait_for_answer("hosted", 1)
        finally:
            is_done.set()
        calling.result()
        client.close()
    assert {text for _, _, text in answers} == {"cards"}
