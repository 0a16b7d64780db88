"""The scripts of docs/scripting.md, as they are printed there, against a real server."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.site import ROOT, Site
from tests.support.tuning import make_prompt, make_sentences

FINE_TUNING, FEEDBACK, END_TO_END = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scripting.md").read_text(), re.S)


def test_the_scripts_run(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("".join(f"Question {number}?\n" for number in range(20)))
    chats = [[*make_prompt(prompt), {"role": "assistant", "content": answer}] for prompt, answer in make_sentences(10)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    with Site(tmp_path / "home").serve() as site:
        key = site.run_command("user", "admin", "--role", "admin", "--api-key")["api_key"]
        line = [sys.executable, "-c", END_TO_END, tiny_model, "prompts.txt"]
        environment = os.environ | {"WHETSTONE_URL": site.url, "WHETSTONE_KEY": key}
        done = subprocess.run(line, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "base preferences" in done.stdout and "brief preferences" in done.stdout
        # Twenty prompts leave too few held-out rankings for a verdict, so the script must not promote the model.
        assert "The verdict is unclear" in done.stdout and "/arena/?match=" in done.stdout
        assert site.create_api_client(key).get("/api/models/base").json()["default"]

        names = {"messages": make_prompt("How long do refunds take?")}
        with pytest.warns(DeprecationWarning):  # as the client calls all of fine-tuning
            exec(FINE_TUNING.replace("http://127.0.0.1:8000", site.url).replace("wk-...", key), names)
        assert names["job"].fine_tuned_model.startswith("ft:base:support:")
        exec(FEEDBACK, names)
        assert names["client"].chat.completions.retrieve(names["answer"].id).feedback["rating"] == "down"
