"""Reading a transformers model and its tokenizer: safetensors or GGUF only, and never the repository's own code.

Of a multimodal checkpoint only the text model is loaded, as the text-only class.
"""

import copy
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from inference import cpu
from inference.architecture import Architecture, is_encoder
from inference.backend import MODEL_BUILD_LOCK
from inference.errors import Refused
from inference.llm.chat_format import ChatFormat
from inference.llm.families import gguf_header
from inference.protocol import ModelSource
from inference.sources import fetch
from inference.transformers_internals import clear_weight_conversions

# From a multimodal checkpoint's names for its text model's weights, to those of the text-only class.
TEXT_NAMES = {r"^language_model\.lm_head\.": "lm_head.", r"^(?:model\.)?language_model\.(?:model\.)?": "model."}
# Text models that transformers has no causal class for. On text alone, their multimodal RoPE is the plain one.
_EQUIVALENT_TEXT_TYPES = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
# Left packed, these formats would fetch kernels from the Hub, and their layers pass no gradient.
DEQUANTIZED_METHODS = ("mxfp4", "fp8")

# On import, bitsandbytes asks the Hub for native CPU code. This sends that lookup to a place where there is none.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@cache
def is_bfloat16_fast() -> bool:
    """Without hardware for it, bfloat16 is many times slower than float32."""
    if get_device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu.has_bfloat16()


def select_dtype(name: str | None = None) -> torch.dtype:
    """The named type, or the one that the device is fastest at."""
    return getattr(torch, name or ("bfloat16" if is_bfloat16_fast() else "float32"))


def locate(source: ModelSource) -> Path:
    """Return the model's directory, or its GGUF file."""
    path = fetch(source)
    if path.is_dir() and not (path / "config.json").exists():
        files = sorted(path.glob("*.gguf"))
        if len(files) != 1:
            raise Refused(f"{source.location} is not a model: it holds neither config.json nor one GGUF file.")
        return files[0]
    if path.is_dir() and not any(path.glob("*.safetensors")):
        raise Refused(f"{source.location} has no safetensors weights. Pickled weights can run code, so convert them.")
    return path


def compute_fingerprint(path: Path) -> str:
    """Changes when a model's files do, so that nothing made from the old ones is used."""
    files = sorted(path.glob("*.safetensors")) + sorted(path.glob("*config.json")) if path.is_dir() else [path]
    return repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def list_weight_files(directory: Path) -> list[Path]:
    """The safetensors files that transformers would read. A repository may hold others in another format."""
    if (single_file := directory / "model.safetensors").exists():
        return [single_file]
    index = json.loads((directory / "model.safetensors.index.json").read_bytes())
    return [directory / Path(name).name for name in sorted(set(index["weight_map"].values()))]


def load_config(source: ModelSource) -> Any:
    from transformers import AutoConfig

    with open_checkpoint(source) as (directory, options):
        if "gguf_file" in options:
            gguf_header.check_not_truncated(directory / options["gguf_file"])
        config = AutoConfig.from_pretrained(directory, **options)
        if "gguf_file" in options:
            gguf_header.complete_config(config, directory / options["gguf_file"])
    return config


def get_quantization_method(config: Any) -> str:
    """Of a checkpoint that is already quantized, such as "awq" or "mxfp4"."""
    return (getattr(config, "quantization_config", None) or {}).get("quant_method", "")


def get_text_config(config: Any) -> Any:
    """The config of a multimodal checkpoint's language model, or `config` itself for any other."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text = getattr(config, "text_config", None)
    if text is not None and text.model_type in _EQUIVALENT_TEXT_TYPES:
        text = _convert_to_plain_rope(text)
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return config
    text = copy.deepcopy(text)
    for name in "architectures", "dtype", "id2label", "label2id", "quantization_config", "tie_word_embeddings":
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    return text


def _convert_to_plain_rope(text_config: Any) -> Any:
    from transformers import AutoConfig

    settings = text_config.to_dict()
    model_type = _EQUIVALENT_TEXT_TYPES[settings.pop("model_type")]
    rope = {name: value for name, value in settings["rope_parameters"].items() if not name.startswith("mrope_")}
    rope.pop("type", None)  # "mrope", in older files
    return AutoConfig.for_model(model_type, **settings | {"rope_parameters": rope})


def load_tokenizer(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    with open_checkpoint(source) as (directory, options):
        tokenizer = AutoTokenizer.from_pretrained(directory, **options)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise Refused(f"{source.location} has no tokenizer files.")
    return tokenizer


def load_format(source: ModelSource) -> ChatFormat:
    """The model's chat format, which also stops at the tokens that its generation settings name."""
    path = locate(source)
    settings = path / "generation_config.json"
    with open_checkpoint(source):
        generation = json.loads(settings.read_bytes()) if settings.exists() else {}
        stops = gguf_header.stop_ids(path) if path.is_file() else generation.get("eos_token_id")
    stops = [stops] if isinstance(stops, int) else stops or ()
    return ChatFormat(load_tokenizer(source), stops, generation_config=generation)


def load_model(
    source: ModelSource, dtype: torch.dtype | str = torch.float32, auto_class: Any = None, **extra: Any
) -> Any:
    """The model in evaluation mode. `extra` goes to `from_pretrained`; without a `device_map` it is on the CPU.

    It is a causal language model with all its weights, unless `auto_class` asks for another head, which may be new.
    """
    from transformers import AutoModelForCausalLM, GgufConfig

    # A CPU keeps a bfloat16 kernel for each of the last 1,024 shapes, which batches of any length fill: a gigabyte.
    for cache_size in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache_size, "64")
    with open_checkpoint(source) as (directory, options):
        if "gguf_file" in options:  # Left packed, some families would fetch native code from the Hub.
            options |= {"config": load_config(source), "quantization_config": GgufConfig(dequantize=True)}
        else:
            options["use_safetensors"] = True
            config = load_config(source)
            if get_quantization_method(config) in DEQUANTIZED_METHODS:
                config.quantization_config["dequantize"] = True
                options["config"] = config
            if (text := get_text_config(config)) is not config:
                text.num_labels = extra.pop("num_labels", text.num_labels)
                options |= {"config": text, "key_mapping": TEXT_NAMES}
        model, report = (auto_class or AutoModelForCausalLM).from_pretrained(
            directory, dtype=dtype, output_loading_info=True, **options, **extra
        )
    if "key_mapping" in options:
        clear_weight_conversions(model)  # It is saved as the text model that it now is, under that class's names.
    if auto_class is None and report["missing_keys"]:
        raise Refused(
            f"{source.location} is not a whole causal language model: it lacks {min(report['missing_keys'])}."
        )
    return model.eval()


def build_skeleton(source: ModelSource, config: Any) -> Any:
    """The causal language model's modules and shapes, with no weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    config = get_text_config(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder(config):
        raise Refused(f"{source.location} is a {config.model_type} model, not a causal language model.")
    with open_checkpoint(source), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def measure(source: ModelSource) -> Architecture:
    """The architecture of a decoder, an encoder or a reward model. Reads no weights."""
    from transformers import AutoModel

    config = load_config(source)
    if config.is_encoder_decoder:
        raise Refused(f"{source.location} is an encoder-decoder model. Whetstone serves decoders and encoders.")
    if is_encoder(config):
        with open_checkpoint(source), torch.device("meta"):
            model = AutoModel.from_config(config, trust_remote_code=False)
    else:
        model = build_skeleton(source, config)
    classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return Architecture.from_model(
        model,
        reward_head=classifier and config.num_labels == 1,
        multimodal=model.config.model_type != config.model_type,
        quantization=get_quantization_method(config),
    )


@contextmanager
def open_checkpoint(source: ModelSource) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the directory and the options for `from_pretrained`, and convert errors raised inside to `Refused`."""
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    disable_progress_bar()
    set_verbosity_error()  # It would call a checkpoint damaged for lacking a head that we add.
    path = locate(source)
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    try:
        with MODEL_BUILD_LOCK:
            yield (path, options) if path.is_dir() else (path.parent, options | {"gguf_file": path.name})
    except (Refused, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A damaged file fails in whichever parser meets it.
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs code from its own repository, which is never run."
        raise Refused(f"Could not load {source.location}: {reason}") from error
