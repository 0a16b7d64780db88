"""Twenty people chat, vote, rank, import and call a deployment beside a training job, while processes are killed.

python -m benchmarks.soak [--database sqlite|postgres] [--seconds 60] [--kills 4] [--seed 0]

Everything runs on loopback in a new home, with a tiny random model. The seed fixes who does what, their pauses, and
which process is killed when. It fails unless everything acknowledged is stored exactly once and the training ends.
Meanwhile the deployment is rolled out from a mock model to the tiny one, with the mock as its fallback, and back.
"""

import argparse
import json
import random
import secrets
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.load import STORED, Load
from tests.support.mock_endpoint import MockEndpoint
from tests.support.servers import wait_until
from tests.support.services import Postgres, Redis
from tests.support.site import Site, create_database
from tests.support.tiny import save_tiny_model
from tests.support.tuning import make_sentences
from webapp.jobs.process import NICENESS

ACTIVITIES = {"chat": 7, "rank": 4, "complete": 4, "vote": 2, "import_chats": 1, "import_dataset": 2}
ROLES = {"rank": "annotator", "import_dataset": "admin"}
VICTIMS = ["web", "engine", "worker", "training"]
CHATS_PER_IMPORT, ROWS_PER_IMPORT = 300, 2000
ALSO_STORED = """
from webapp.api.models import StoredCompletion
from webapp.datasets.models import Version
imported = Message.objects.filter(text__startswith="imported").values_list("text", flat=True)
from collections import Counter
whole = Counter(text.split("#")[0] for text in imported)
assert len(set(imported)) == len(imported) and set(whole.values()) <= {%d}, whole
stored["import_chats"] = list(whole)
stored["import_dataset"] = [v.name for v in Version.objects.published().filter(records=%d)]
# A completion that was stored but whose response was lost is asked for again, under a new id.
stored["complete"] = [i for i in StoredCompletion.objects.values_list("public_id", flat=True) if i in %r]
"""


class Soak(Load):
    chat_model = "tiny"

    def __init__(self, site: Site, mock: MockEndpoint, seed: int) -> None:
        kinds = [kind for kind, count in ACTIVITIES.items() for _ in range(count)]
        super().__init__(site, mock, {f"{ROLES.get(kind, 'user')}-{n}": kind for n, kind in enumerate(kinds)})
        self.draws = {name: random.Random(f"{seed} {name}") for name in self.user_actions}
        make = "{user.username: keys.create(user, 'soak') for user in User.objects.all()}"
        imports = "import json; from webapp.accounts import keys; from webapp.accounts.models import User"
        keys = json.loads(site.run_python(f"{imports}; print(json.dumps({make}))"))
        self.apis = {name: site.create_api_client(key) for name, key in keys.items()}

    @property
    def stored(self) -> str:
        return STORED + ALSO_STORED % (CHATS_PER_IMPORT, ROWS_PER_IMPORT, set(self.acknowledged["complete"]))

    def wait_for_recovery(self) -> None:
        wait_until(lambda: all(self.acknowledged.values()), 180)

    def _pause(self, name: str) -> None:
        time.sleep(self.draws[name].uniform(2, 6) * (4 if self.user_actions[name].startswith("import") else 1))

    def _complete(self, visitor: object, label: str) -> str:
        api = self.apis[threading.current_thread().name]
        body = {"model": "support", "messages": [{"role": "user", "content": label}], "max_tokens": 8, "store": True}
        return self._request(lambda: api.post("/v1/chat/completions", json=body)).json()["id"]

    def _import_dataset(self, visitor: object, label: str) -> str:
        api = self.apis[threading.current_thread().name]
        rows = "".join(
            json.dumps({"prompt": f"{label} {n}", "response": "Yes."}) + "\n" for n in range(ROWS_PER_IMPORT)
        )
        self._request(lambda: api.post("/api/datasets", data={"name": label}, files={"file": ("rows.jsonl", rows)}))
        return label

    def _import_chats(self, visitor, label: str) -> str:
        """As the page's form sends a ChatGPT export."""

        def send_chat(number: int) -> dict:
            content = {"content_type": "text", "parts": [f"imported {label}#{number}"]}
            node = {"parent": None, "message": {"author": {"role": "user"}, "content": content}}
            return {"title": f"{label} {number}", "current_node": "a", "mapping": {"a": node}}

        form = {"submission": secrets.token_hex(8)}
        files = {"file": ("conversations.json", json.dumps(list(map(send_chat, range(CHATS_PER_IMPORT)))))}
        response = self._request(lambda: visitor.http.post("/chat/transfer/", data=form, files=files))
        return f"imported {label}" if response.is_redirect else ""  # It is refused while an earlier one runs.


def kill(site: Site, victim: str) -> bool:
    """False if there was no such process, as when the training has ended or is between two attempts."""
    if victim == "training":
        jobs = wait_until(lambda: site.find_process("worker")).children()
        processes = [job for job in jobs if job.is_running() and job.nice() == NICENESS["training"]]
    else:
        processes = [wait_until(lambda: site.find_process(victim))]
    for process in processes:
        process.kill()
    return bool(processes)


def cycle_rollouts(site: Site, is_done: threading.Event) -> int:
    """Take the deployment through shadow traffic, a share, all traffic and a rollback, again and again."""
    steps = [
        ("update", "support", "--model", "tiny", "--fallback", "hosted", "--shadow"),
        ("update", "support", "--traffic", 0.5),
        ("update", "support", "--traffic", 1),
        ("rollback", "support"),
    ]
    rollout_count = 0
    while not is_done.is_set():
        for step in steps:
            state = site.run_command("deployment", *step)
            is_done.wait(3)
        assert (state["revision"], state["candidate"]) == (1, None), state
        rollout_count += 1
    return rollout_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite", help="postgres adds Redis")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=10, help="of the training job, which should outlast the kills")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    with ExitStack() as stack:
        directory, services = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if options.database == "postgres":
            services["DATABASE_URL"] = create_database(stack.enter_context(Postgres()).url)
            services["REDIS_URL"] = stack.enter_context(Redis()).url
        mock = stack.enter_context(MockEndpoint())
        site = stack.enter_context(Site(directory / "home", **services)).serve()
        site.run_command("model", "add", "tiny", save_tiny_model(directory / "tiny", max_position_embeddings=256))
        mock.set_script("hosted")
        site.run_command("model", "add", "hosted", mock.url, "--remote-name", "hosted")
        site.run_command("deployment", "create", "support", "--model", "hosted")
        rows = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in make_sentences(200)]
        (directory / "answers.jsonl").write_text("\n".join(rows))
        site.run_command("dataset", "import", "answers", directory / "answers.jsonl")
        run = "train", "sft", "--model", "tiny", "--dataset", "answers", "--name", "tuned", "--epochs", options.epochs
        job = site.run_command(*run)["job"]

        is_done = threading.Event()
        rollouts = stack.enter_context(ThreadPoolExecutor(1)).submit(cycle_rollouts, site, is_done)
        stack.callback(is_done.set)
        with Soak(site, mock, options.seed) as soak:
            calm = 2 * options.seconds / (options.kills + 2)
            time.sleep(calm)
            undisturbed = {name: list(waits) for name, waits in soak.waits.items()}
            victims = [victim for _ in range(options.kills) for victim in draw.sample(VICTIMS, len(VICTIMS))]
            killed = []
            for victim in victims[: options.kills]:
                killed += [victim] * kill(site, victim)
                time.sleep(calm / 2)
            soak.assert_nothing_is_lost_or_doubled()
        trained = site.run_command("job", "show", job, "--wait")
        assert trained["status"] == "done", trained
        assert not [refusal for refusal in soak.refusals if "Something went wrong" in refusal], soak.refusals

    print(f"{options.database}, seed {options.seed}; killed: {', '.join(killed)}")
    print(f"Rollouts that were rolled back: {rollouts.result()}")
    print("Stored exactly once:", ", ".join(f"{len(done)} {kind}" for kind, done in soak.acknowledged.items()))
    for title, waits in ("Before the first kill", undisturbed), ("In all", soak.waits):
        slowest = max(waits, key=lambda name: max(waits[name], default=0))
        median = statistics.median(wait for user_waits in waits.values() for wait in user_waits)
        print(
            f"{title}: median wait {median:.2f} s, longest {max(waits[slowest]):.1f} s ({soak.user_actions[slowest]})"
        )


if __name__ == "__main__":
    main()
