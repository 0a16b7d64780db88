"""The private parts of transformers that we use still work, and nothing else uses any."""

import ast
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.requirements import Requirement
from packaging.version import Version

from inference import transformers_internals as internals
from inference.llm.loading import load_model
from inference.protocol import ModelSource
from tests.support.tiny import save_tiny_model

ROOT = Path(__file__).parents[2]
DOCUMENTED_MODULES = {
    "transformers",
    "transformers.modeling_layers",
    "transformers.modeling_rope_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.utils.logging",
}
PRIVATE_ATTRIBUTE = re.compile(
    r"\._(attn_implementation|supports_att\w+|apply_gate|apply_post\w+|weight_conversions)\b"
)


def test_no_other_module_uses_private_parts():
    packages = "annotate", "evaluation", "inference", "training", "webapp"
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        source = path.read_text()
        if path == Path(internals.__file__):
            continue
        assert not PRIVATE_ATTRIBUTE.search(source), path
        for node in ast.walk(ast.parse(source)) if "transformers" in source else ():
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "transformers":
                assert node.module in DOCUMENTED_MODULES, path
                assert not any(alias.name.startswith(("_", "modeling_")) for alias in node.names), path


def test_the_version_is_bounded_to_the_tested_minor_release():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [requirement.specifier for requirement in requirements if requirement.name == "transformers"]
    tested = Version(version("transformers"))
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed


def test_the_wrappers_do_what_they_say(tmp_path):
    """The GGUF functions are tested on real files, in llm/test_gguf.py."""
    save_tiny_model(tmp_path, "mixtral", num_local_experts=2)
    model = load_model(ModelSource(location=str(tmp_path)))
    assert internals.supports_attention_backend(model)
    with internals.use_attention_implementation(model.config, "eager"):
        assert model(torch.tensor([[5, 6]]), output_attentions=True).attentions[0].shape == (1, 4, 2, 2)
    assert internals.get_attention_implementation(model.config) == "sdpa"

    inputs, weights = torch.randn(5, 8), torch.randn(2, 8, 8)
    product = internals.multiply_grouped(inputs, weights, torch.tensor([2, 5], dtype=torch.int32))
    torch.testing.assert_close(product, torch.cat([inputs[:2] @ weights[0], inputs[2:] @ weights[1]]))
    gated = internals.apply_expert_gate(model.model.layers[0].mlp.experts, inputs)
    torch.testing.assert_close(gated, torch.nn.functional.silu(inputs[:, :4]) * inputs[:, 4:])
    assert internals.parse_content('{"a": 1}', "json", {}) == {"a": 1}
