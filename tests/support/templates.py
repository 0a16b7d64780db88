"""The chat templates that TRL ships, each with a byte-level tokenizer that has its control tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.support.tiny import make_tiny_tokenizer

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
# All but those of a diffusion model. TRL derives those whose names end in "_training" from the models' own.
ALL_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja") if not path.stem.startswith("diffusion"))
NAMES = [name for name in ALL_NAMES if not name.endswith("_training")]
# One template for each syntax of calls and of thoughts.
FAMILIES = [
    *("smollm2", "qwen3", "qwen3_5_think", "glm4moe", "glm5", "minicpm5", "deepseekv4_1_flash", "muse_spark", "gptoss"),
    *("inkling", "deepseekv3", "deepseekv3_v5", "gemma4_v10", "lfm2_2_5_v3", "olmo3_instruct", "mistral_large_4"),
    *("mistral_7b_v0_3", "mistral_nemo", "llama3_1"),
]
_SPECIAL = re.compile(
    r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<｜[^<>｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>|</s>'
)
_NOT_SPECIAL = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")  # as in Qwen's tokenizers


def read_template_source(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def make_family_tokenizer(name):
    template = read_template_source(name)
    tokenizer = make_tiny_tokenizer(template)
    special = {"<s>", "</s>", *_SPECIAL.findall(template)}
    tokenizer.add_tokens(sorted(special), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_NOT_SPECIAL.findall(template))))
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    return tokenizer


def make_tool(name, **properties):
    described = {key: schema | {"description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}", "parameters": parameters}}


def make_tool_call(name, id="", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | ({"id": id} if id else {})
