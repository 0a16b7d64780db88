"""The whole loop on a running site, with a tiny model: add, import, SFT, DPO, evaluate, chat and export."""

import json
import sys
from pathlib import Path

from tests.support.site import Site
from tests.support.tiny import save_tiny_model
from tests.support.tuning import make_sentences

ANSWER = "It naps."
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 320, "initializer_range": 0.1}


def run_loop(directory: Path) -> None:
    model = save_tiny_model(directory / "base", **SHAPE)
    prompts = [prompt for prompt, _ in make_sentences(64)]
    rows = [{"prompt": prompt, "chosen": ANSWER, "rejected": "It runs!"} for prompt in prompts]
    (directory / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Site(directory / "home", HF_HUB_OFFLINE="1").serve() as site:
        site.run_command("model", "add", "base", model, "--quantize", "none")
        site.run_command("dataset", "import", "pairs", directory / "pairs.jsonl")
        common = "--dataset", "pairs", "--wait"
        sft = "--model", "base", "--name", "sft", "--epochs", 8, "--learning-rate", 3e-3
        site.run_command("train", "sft", *sft, *common)
        site.run_command("train", "dpo", "--model", "sft", "--name", "dpo", "--learning-rate", 1e-5, *common)
        site.run_command("eval", "dpo", "preferences", "--dataset", "pairs")
        with site.create_api_client(site.run_command("user", "root", "--role", "admin", "--api-key")["api_key"]) as api:
            body = {"model": "dpo", "messages": [{"role": "user", "content": prompts[0]}], "temperature": 0}
            reply = api.post("/v1/chat/completions", json=body | {"max_tokens": 20}).raise_for_status().json()
        text = reply["choices"][0]["message"]["content"]
        assert text == ANSWER, f"The model was taught {ANSWER!r}, and answers {text!r}."
        site.run_command("model", "export", "dpo", directory / "merged", "--merge")
    print(f"The tuned model answers {text!r}.")


if __name__ == "__main__":
    run_loop(Path(sys.argv[1]))
