"""Makes the small home that each release leaves in tests/releases, and that every later one must open.

python -m tests.support.release_home tests/releases/VERSION

A release that stores something new uses it here, and adds the call or page that shows it to `CALLS` or `PAGES`.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.documents import write_articles
from tests.support.servers import wait_until
from tests.support.site import CORPUS, Site
from tests.support.tiny import save_tiny_model
from tests.support.tiny_encoder import save_tiny_encoder
from tests.support.tuning import make_classified_texts, make_prompt, make_sentences
from tests.support.visitors import Visitor

PASSWORD = "a long enough phrase"
SET_UP = """
from pathlib import Path
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from webapp.storage import files
from webapp.accounts.models import User
from webapp.catalog.actions import register
User.objects.update(password=PBKDF2PasswordHasher().encode({password!r}, "whetstone-fixture-salt-0", 1000))
stored = files.store(Path({model!r}), "models")
register("base", "causal", stored=stored, published=True, info={{"chat_template": True, "context_length": 2048}})
"""
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
TOOL_USE = [
    *make_prompt("Is it cold in Oslo?"),
    {"role": "assistant", "content": "", "reasoning_content": "I should look it up.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3 °C"},
    {"role": "assistant", "content": "Yes."},
]
# With an admin's key, later releases must answer these as this one did, though they may add fields.
CALLS = [
    ["/api/datasets", None],
    ["/api/datasets/tools/export", None],
    ["/api/datasets/masked/export", None],
    ["/api/projects/{project}", None],
    ["/api/projects/{project}/tasks", None],
    ["/api/projects/{project}/results", None],
    ["/api/completions", None],
    ["/api/evaluations", None],
    ["/api/rubrics", None],
    ["/api/rubrics/reports/{report}", None],
    ["/api/models/improved", None],
    ["/api/matches/tuned", None],
    ["/api/deployments/support", None],
    ["/v1/files/{file}/content", None],
    ["/v1/fine_tuning/jobs", None],
    ["/api/collections/help", None],
    ["/v1/embeddings", {"model": "elmo", "input": "the cat"}],
]
PAGES = ["/projects/{project}/", "/jobs/{improving}/", "/jobs/{judging}/", "/datasets/completions/", "/people/log/"]


def fetch_response(api, path, body):
    response = (api.post(path, json=body) if body else api.get(path)).raise_for_status()
    return response.json() if response.headers["Content-Type"].split(";")[0] == "application/json" else response.text


def run_workflow(site, directory):
    """Goes once round the loop."""
    for name in "admin", "annotator", "user":
        key = site.run_command("user", name, "--role", name, "--api-key")["api_key"]
    model = save_tiny_model(directory / "base", hidden_size=32, intermediate_size=32, tie_word_embeddings=True)
    site.run_python(SET_UP.format(password=PASSWORD, model=str(model)))
    (directory / "pets.txt").write_text(CORPUS)
    site.run_command("ngram", "train", "pets", directory / "pets.txt")
    (directory / "prompts.txt").write_text("".join(f"Tell me about pet {number}\n" for number in range(6)))
    project = site.run_command(
        "project", "add", "ranks", directory / "prompts.txt", "--model", "pets", "--max-tokens", 12
    )
    annotator, user = Visitor(site, "annotator"), Visitor(site, "user")
    for _ in range(5):
        annotator.rank(project["project"], annotator.fetch_cards(project["project"])[0]).raise_for_status()
    site.run_command("project", "freeze", "ranks", "ranked")
    site.run_command(
        "train", "dpo", "--model", "base", "--dataset", "ranked", "--name", "tuned", "--lora-rank", 2, "--wait"
    )
    train_classifier(site, directory)
    (directory / "questions.csv").write_text("question,answer\nOne and one?,2\nTwo and two?,4\n")
    site.run_command("eval", "tuned", "questions", "--data", directory / "questions.csv", "--max-tokens", 4)
    chat = user.send_chat("pets", "Naïve café, 日本語 and 🦜: the cat")
    with user.open_socket() as socket:
        socket.call("rate", conversation=chat.conversation, message=chat.reply, liked=True)
    user.submit_vote(user.start_battle("The dog", ["pets", "base"]))
    admin_key = site.run_command("user", "admin", "--api-key")["api_key"]
    with site.create_api_client(admin_key) as api:
        names = run_api_workflow(site, api, directory)
        calls = [[path.format(**names), body, fetch_response(api, path.format(**names), body)] for path, body in CALLS]
    import_a_chat(site, user)
    return {
        "api_key": key,
        "admin_key": admin_key,
        "calls": calls,
        "pages": [path.format(**names) for path in PAGES],
        "chats": user.http.get("/chat/export.json").raise_for_status().json(),
        "chat": user.http.get(f"/chat/{chat.conversation}/export.md").text,
        "dataset": site.run("dataset", "export", "ranked", "--format", "trl").stdout,
        "perplexity": {
            name: site.run_command("perplexity", name, directory / "pets.txt")["perplexity"]
            for name in ("pets", "tuned")
        },
    }


def train_classifier(site, directory):
    rows = [{"prompt": record.prompt, "completion": record.responses[0].text} for record in make_classified_texts(12)]
    (directory / "intents.json").write_text(json.dumps(rows))
    site.run_command("dataset", "import", "intents", directory / "intents.json")
    site.run_command("model", "add", "intent-encoder", save_tiny_encoder(directory / "intent-encoder"))
    site.run_command(
        "train", "classify", "--model", "intent-encoder", "--dataset", "intents", "--name", "router", "--wait"
    )


def run_api_workflow(site, api, directory):
    """Returns the ids that `CALLS` and `PAGES` need."""
    from inference.encoder.elmo import SPECIAL, BiLm

    def call(verb, path, **body):
        response = api.request(verb, path, json=body)
        assert response.is_success, response.text
        return response.json()

    def wait_for_job(path):
        running = "validating_files", "queued", "running"
        job = wait_until(lambda: (now := api.get(path).json())["status"] not in running and now, 900)
        assert job["status"] in ("done", "succeeded"), job
        return job["id"]

    def run(path, **body):
        return wait_for_job(f"/api/jobs/{call('POST', path, **body)['id']}")

    def write_jsonl(name, rows):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return directory / f"{name}.jsonl"

    row = {"messages": TOOL_USE, "tools": TOOLS, "category": "weather"}
    private = {"messages": [*make_prompt("Write to kim@example.org"), TOOL_USE[-1]]}
    site.run_command("dataset", "import", "tools", write_jsonl("tools", [row, private]))
    run("/api/datasets/masked/derive", sources=["tools"], mask_personal=True, dedupe=True)

    settings = {"criteria": ["Correct: yes, no", "Tone: 1-5"], "guidelines": "Be brief."}
    project = call("POST", "/api/projects", name="criteria", **settings)["id"]
    tasks = f"/api/projects/{project}/tasks"
    run(tasks, prompts=["The cat", "The dog", "A bird"], models=["pets"], count=2, max_tokens=12)
    call("POST", f"{tasks}/{api.get(tasks).json()['items'][-1]['id']}/drop")
    assignments, ratings = f"/api/projects/{project}/assignments", {"correct": ["no", "yes"], "tone": [2, 5]}
    for lease in call("POST", assignments)["assignments"]:
        call("PUT", f"{assignments}/{lease['id']}/answer", ranks=[1, 0], criteria=ratings)
    judging = run(f"/api/projects/{project}/judge", model="base")

    pairs = [
        {"prompt": prompt, "chosen": f"{answer}!", "rejected": f"{answer}."} for prompt, answer in make_sentences(24)
    ]
    site.run_command("dataset", "import", "pairs", write_jsonl("pairs", pairs))
    criteria = [{"name": "kind", "question": "Is the reply kind?"}, {"name": "short", "max_words": 9}]
    call("POST", "/api/rubrics", name="rules", criteria=criteria, judge="base")
    report = site.run_command("rubric", "agreement", "rules", "--dataset", "pairs", "--limit", 4)["report"]
    call("POST", f"/api/rubrics/reports/{report}/corrections", pair=0, side=0, criterion="kind", answer=True)
    improving = run("/api/tuning/improve", model="base", dataset="pairs", name="improved")
    call("POST", "/api/matches", model="tuned")
    cases = write_jsonl("cases", [{"prompt": f"Ticket {number}", "completion": "billing"} for number in range(3)])
    site.run_command("dataset", "import", "cases", cases, "--test-set")
    run("/api/evaluations", models=["tuned"], task="rubric", dataset="cases", baseline="base", max_tokens=4)

    chats = write_jsonl(
        "chats", [{"messages": [*make_prompt(p), {"role": "assistant", "content": a}]} for p, a in make_sentences(4)]
    )
    file = api.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": (chats.name, chats.read_bytes())})
    job = call("POST", "/v1/fine_tuning/jobs", model="base", training_file=file.json()["id"], suffix="pets")
    wait_for_job(f"/v1/fine_tuning/jobs/{job['id']}")
    stored = {"store": True, "metadata": {"app": "support"}, "max_tokens": 8}
    completion = call("POST", "/v1/chat/completions", model="pets", messages=make_prompt("The cat"), **stored)["id"]
    call("POST", f"/v1/chat/completions/{completion}/feedback", rating="down", correction="It sat.")

    BiLm([*SPECIAL, "the", "cat"], 16).save(directory / "elmo")  # The smallest that can be trained has megabytes.
    site.run_python(
        "from pathlib import Path; from webapp.storage import files; from webapp.catalog.actions import register\n"
        f"register('elmo', 'encoder', stored=files.store(Path({str(directory / 'elmo')!r}), 'models'), quantize='none')"
    )
    articles = write_articles(directory / "help")
    site.run_command("collection", "import", "help", articles, "--encoder", "elmo", "--wait")
    call("PATCH", "/api/models/base", system_prompt="Be brief.")
    call("POST", "/api/deployments", name="support", model="base", fallback="pets", max_tokens=4)
    call("PATCH", "/api/deployments/support", system_prompt="Be kind.")
    call("PATCH", "/api/deployments/support/recipe", base_model="base")
    call("PUT", "/api/usage/prices/base", input_price=1, output_price=2)
    call("POST", "/v1/chat/completions", model="support", messages=make_prompt("The dog"), store=True)
    return {"project": project, "report": report, "judging": judging, "improving": improving, "file": file.json()["id"]}


def import_a_chat(site, user):
    """With an attachment, reasoning and a tool call, which the tiny models do not write."""
    turns = [*TOOL_USE[:1], TOOL_USE[1] | {"model": "base"}]
    messages = [turn | {"id": number, "parent": number - 1 or None} for number, turn in enumerate(turns, 1)]
    messages[0]["attachments"] = [{"name": "trip.md", "passages": [{"heading": "Plan", "text": "Oslo in May."}]}]
    messages[1]["passages"] = [{"text": "Oslo in May.", "source": "attachment: trip.md", "url": ""}]
    chat = {"format": "whetstone-chat", "version": 2, "title": "Oslo", "current": 2, "messages": messages}
    assert user.http.post("/chat/transfer/", files={"file": ("chats.json", json.dumps([chat]))}).is_redirect
    site.run_command("job", "show", site.run_command("job", "list")[0]["job"], "--wait")


def main(target):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with Site(directory / "home", SECRET_KEY="only for making the fixture").serve() as site:
            expected = run_workflow(site, directory)
        site.run_python(
            "from django.contrib.sessions.models import Session; from webapp.jobs.models import Job\n"
            "from django.db import connection\n"
            "from webapp.accounts.models import Receipt; from webapp.storage import files\n"
            "Session.objects.all().delete(); Receipt.objects.all().delete(); files.delete('jobs')\n"
            "Job.objects.update(worker='worker'); connection.cursor().execute('VACUUM')"
        )
        target.mkdir(parents=True)
        expected["rows"] = site.run_command("backup", target / "backup.zip")["rows"]
        (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        with tarfile.open(target / "home.tar.gz", "w:gz") as archive:
            for member in "whetstone.sqlite3", "files":
                archive.add(site.home / member, member)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
