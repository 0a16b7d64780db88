"""The options of the catalog's jobs: adding a model, and exporting one."""

from typing import Literal

from webapp.catalog.limits import MAX_SOURCE_LENGTH, MAX_SYSTEM_PROMPT_LENGTH
from webapp.jobs.options import JobOptions, define_option

EXPORT_FORMATS = {
    "adapter": "LoRA adapter: small, for PEFT and vLLM beside the base model",
    "merged": "Whole weights: for transformers and vLLM",
    "q8_0": "GGUF at 8 bits (Q8_0): for llama.cpp and Ollama",
    "q4_0": "GGUF at 4 bits (Q4_0): half the size, and less exact",
}
QUANTIZATIONS = {
    "": "Automatic: int8 on a CPU, 16 bits on a GPU with enough memory",
    "int8": "int8: nearly lossless",
    "int4": "int4: half the memory",
    "nf4": "NF4: half the memory",
    "none": "None: the original weights",
}


class AddModelOptions(JobOptions):
    """A request to add a model. It is stored in the model's row, so that no job holds the API key."""

    name: str = define_option(
        positional=True, max_length=100, help="What users see in the model picker and send to the API."
    )
    source: str = define_option(
        positional=True,
        max_length=MAX_SOURCE_LENGTH,
        help="A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct; the path of a directory, a GGUF file "
        "or an ARPA file on the server; or the URL of an OpenAI-compatible server, such as http://localhost:11434/v1.",
    )
    quantize: Literal["", "int8", "int4", "nf4", "none"] = define_option(
        "", label="Quantization", choices=QUANTIZATIONS
    )
    dtype: Literal["", "float32", "bfloat16"] = define_option("", help="Alone, it implies --quantize none.")
    remote_name: str = define_option(
        "", label="Name on the other server", max_length=300, help="Needed if that server has several models."
    )
    api_key: str = define_option("", label="Key for the other server", max_length=1000, help="It is never shown again.")
    system_prompt: str = define_option(
        "",
        multiline=True,
        max_length=MAX_SYSTEM_PROMPT_LENGTH,
        help="It starts every conversation with this model that has no system prompt of its own.",
    )


class PrepareOptions(JobOptions):
    model: str = define_option(refers_to="model")
    starter: bool = False  # one of the models that a new installation starts with


class ExportOptions(JobOptions):
    model: str = define_option(refers_to="model")
    form: str = define_option(label="Format", choices=EXPORT_FORMATS, help=f"One of {', '.join(EXPORT_FORMATS)}.")
    repository: str = define_option(
        "",
        max_length=200,
        help="Push to this repository of the Hub, such as your-team/your-model, with the worker's HF_TOKEN.",
    )
    public: bool = define_option(False, label="Let everyone on the Hub see it")
