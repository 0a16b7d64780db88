"""A tuned model behaves as it was taught wherever it is taken. tests/inference/vllm loads exports in vLLM."""

import base64
import io
import json
import shutil
import zipfile
from types import SimpleNamespace

import httpx
import pytest
import torch
from django.core.management import CommandError
from huggingface_hub import constants
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from transformers import AutoModelForCausalLM, AutoTokenizer

from inference.sources import fetch
from tests.support.llama_cpp_server import serve_gguf
from tests.support.ollama_server import run_ollama_server
from tests.support.servers import serve_app
from tests.support.vllm_parts import ANSWER, QUESTION, get_tuned_model
from webapp.catalog import actions
from webapp.storage import files

pytestmark = pytest.mark.django_db


@pytest.fixture
def tuned(tmp_path_factory):
    spec = get_tuned_model(tmp_path_factory)
    base = actions.register("base", "causal", location=spec.source.location)
    adapter = files.store(fetch(spec.adapter), "models")
    return actions.register("team/tuned", "causal", parent=base, adapter=adapter, method="sft")


def fetch_answer(url):
    body = {"model": "tuned", "messages": QUESTION, "temperature": 0, "max_tokens": 30}
    [choice] = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["choices"]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
def test_gguf_answers_as_taught_in_llama_cpp_and_ollama(tuned, command, tmp_path, quantization):
    command("model", "export", tuned.name, tmp_path / "out", "--gguf", quantization)
    with serve_gguf(tmp_path / "out" / f"team-tuned-{quantization}.gguf") as url:
        assert fetch_answer(url) == (ANSWER, "stop")
    with run_ollama_server(tmp_path) as server:
        server.create("tuned", tmp_path / "out")
        assert fetch_answer(server.url) == (ANSWER, "stop")


def test_a_system_prompt_cannot_break_out_of_the_modelfile(tuned, command, tmp_path):
    actions.set_system_prompt(tuned, 'Say """\nPARAMETER seed 5\nand "this"')
    command("model", "export", tuned.name, tmp_path / "out", "--gguf", "q8_0")
    with run_ollama_server(tmp_path) as server:
        server.create("tuned", tmp_path / "out")
        details = httpx.post(f"{server.url}/api/show", json={"model": "tuned"}).json()
    assert details["system"].replace("”", '"') == tuned.system_prompt and "seed" not in details["parameters"]


def test_a_models_own_temperature_goes_with_it(tuned, command, tmp_path):
    type(tuned).objects.filter(pk=tuned.pk).update(temperature=0.25)
    command("model", "export", tuned.name, tmp_path / "gguf", "--gguf", "q8_0")
    command("model", "export", tuned.name, tmp_path / "merged", "--merge")
    assert "PARAMETER temperature 0.25" in (tmp_path / "gguf" / "Modelfile").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config.temperature == 0.25
    assert "temperature 0.25" in (tmp_path / "merged" / "README.md").read_text()


def test_the_page_gives_merged_weights_in_the_bases_dtype(tuned, users, signed_in, run_jobs, tmp_path):
    admin = signed_in(users.admin)
    page = admin.post(f"/models/{tuned.pk}/export/", {"form": "merged"}).url
    [job] = run_jobs()
    assert f"/models/exports/{job.pk}/" in admin.get(page).text, job.error
    zipfile.ZipFile(io.BytesIO(b"".join(admin.get(f"/models/exports/{job.pk}/")))).extractall(tmp_path)
    directory = tmp_path / "team-tuned-merged"
    assert {tensor.dtype for tensor in load_file(directory / "model.safetensors").values()} == {torch.bfloat16}
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(directory).generate(**inputs, max_new_tokens=30)
    assert tokenizer.decode(written[0, inputs.input_ids.shape[1] :], skip_special_tokens=True) == ANSWER
    files.delete(job.result["download"])
    assert admin.get(f"/models/exports/{job.pk}/").status_code == 404


def test_a_model_with_all_weights_tuned_is_exported_in_the_dtype_that_it_came_in(tuned, command, tmp_path):
    weights = shutil.copytree(tuned.location, tmp_path / "weights")
    AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).save_pretrained(weights)
    actions.register("full", "causal", parent=tuned.parent, stored=files.store(weights, "models"), method="sft")
    command("model", "export", "full", tmp_path / "out")
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.fixture
def hub(monkeypatch):
    """As much of the Hugging Face Hub as a push uses. `repositories` maps a name to its privacy and its files."""
    repositories = {}

    async def handle(request):
        path, body = request.path_params["path"], await request.body()
        if path == "validate-yaml":
            return JSONResponse({})
        if request.headers.get("authorization") != "Bearer hf_writer":
            return JSONResponse({"error": "No."}, 401)
        if path == "repos/create":
            payload = json.loads(body)
            name, private = f"{payload['organization']}/{payload['name']}", payload.get("visibility") == "private"
            repositories.setdefault(name, SimpleNamespace(private=private or payload.get("private"), files={}))
            return JSONResponse({"url": f"{url}/{name}"})
        _, owner, name, *segments = path.split("/")
        repository = repositories[f"{owner}/{name}"]
        if not segments:
            return JSONResponse({"id": f"{owner}/{name}", "private": bool(repository.private)})
        if segments[0] == "tree":
            return JSONResponse([{"type": "file", "path": file, "size": 1, "oid": "0"} for file in repository.files])
        if segments[0] == "preupload":
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return JSONResponse({"files": modes})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        return JSONResponse({"commitUrl": f"{url}/{owner}/{name}/commit/1", "commitOid": "1"})

    with serve_app(Starlette(routes=[Route("/api/{path:path}", handle, methods=["GET", "POST"])])) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        yield repositories


def test_a_push_is_private_unless_asked_and_names_no_path_of_the_server(tuned, command, hub, monkeypatch):
    assert command("model", "push", tuned.name, "us/ours")["url"].endswith("/us/ours")
    pushed = hub["us/ours"].files
    assert hub["us/ours"].private and {"adapter_model.safetensors", "chat_template.jinja", "README.md"} <= set(pushed)
    assert not any(tuned.location.encode() in content for content in pushed.values())
    command("model", "push", tuned.name, "us/ours", "--merge")
    assert "model.safetensors" in pushed and "adapter_config.json" not in pushed

    command("model", "push", tuned.name, "us/open", "--public")
    assert not hub["us/open"].private
    for repository, reason in ("us/open", "exists and is public"), ("a/b/c", "cannot be a repository"):
        with pytest.raises(CommandError, match=reason):
            command("model", "push", tuned.name, repository)
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    with pytest.raises(CommandError, match="Set HF_TOKEN"):
        command("model", "push", tuned.name, "us/ours")
