"""Scores one prompt with several models and adapters in vLLM. Run it with the Python that has vLLM.

Its argument is a JSON file with a list of cases: `arguments` (vLLM's command line), `adapter`, `prompt` and `output`.
With an empty prompt, the adapter is only loaded.
A server would import vLLM again for each model, so this imports it once and forks for each case.
"""

import argparse
import json
import multiprocessing
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

from vllm import LLMEngine, ModelRegistry, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser


def score_prompt(engine: LLMEngine, prompt: list[int], adapter: LoRARequest) -> list[float]:
    parameters = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    engine.add_request("score", {"prompt_token_ids": prompt}, parameters, lora_request=adapter)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return [row[token].logprob for token, row in zip(prompt[1:], outputs[-1].prompt_logprobs[1:], strict=True)]


def run_case(case: dict, options: argparse.Namespace) -> None:
    if not find_spec("torchvision"):  # Qwen3.5's module imports image processors, which text does not use.
        sys.modules |= {f"torchvision{name}": MagicMock() for name in ("", ".transforms", ".transforms.v2")}
    [architecture] = json.loads(Path(options.model, "config.json").read_text())["architectures"]
    if architecture in ModelRegistry.models:  # Otherwise vLLM starts another Python to inspect the class.
        ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(options))
    adapter = LoRARequest("adapter", 1, case["adapter"], is_3d_lora_weight=options.enable_mixed_moe_lora_format)
    try:
        engine.add_lora(adapter)
    except ValueError as error:
        result = {"refusal": str(error)}
    else:
        result = {"logprobs": score_prompt(engine, case["prompt"], adapter) if case["prompt"] else []}
    Path(case["output"]).write_text(json.dumps(result))


if __name__ == "__main__":
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for case in json.loads(Path(sys.argv[1]).read_text()):
        options, _ = parser.parse_known_args(case["arguments"])
        process = multiprocessing.get_context("fork").Process(target=run_case, args=(case, options))
        process.start()
        process.join()
