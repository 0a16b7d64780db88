"""Times one trainer on every case, in a process of its own, and prints a line of JSON for each run.

    python -m benchmarks.gpu.trainers Whetstone|TRL|Unsloth MODELS_DIRECTORY [CASE...]

Each run is one epoch of LoRA, on a GPU in bfloat16. Its time includes reference passes and rollouts, and no loading.
"""

import gc
import importlib
import json
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.workload import BATCH_SIZE, CASES, GRPO_SAMPLES, GRPO_TOKENS, LORA_RANK, MAX_LENGTH, Case
from training.records import Record

ON_GPU = torch.cuda.is_available()
PRECISION = "bfloat16" if ON_GPU else "float32"  # Most CPUs emulate bfloat16.
DTYPE = getattr(torch, PRECISION)
LIGER = {"use_liger_kernel": True} if ON_GPU and find_spec("liger_kernel") else {}
# The settings that each trainer is timed with, by case. `micro_batch` counts the rows of one pass.
SETTINGS: dict[str, dict[str, list[dict[str, Any]]]] = {
    "Whetstone": {"SFT": [{}, {"checkpointing": True}], "DPO": [{}], "GRPO": [{}], "QLoRA": [{}]},
    "TRL": {
        "SFT": [{"micro_batch": 8, "padding_free": True, **LIGER}, {"micro_batch": 4, **LIGER}],
        "DPO": [{"micro_batch": 2, **LIGER}, {"micro_batch": 1}],
        "GRPO": [{"micro_batch": 8, **LIGER}],
        "QLoRA": [{"micro_batch": 8, "padding_free": True, **LIGER}],
    },
    "Unsloth": {
        "SFT": [{"micro_batch": 8, "checkpointing": False}, {"micro_batch": 8, "checkpointing": "unsloth"}],
        "QLoRA": [{"micro_batch": 8, "checkpointing": False}],
    },
}


def time_whetstone(model: Path, case: Case, records: list[Record], checkpointing: bool = False) -> float:
    from benchmarks.training_runs import score_brevity
    from inference.llm import loading
    from inference.protocol import ModelSource, ModelSpec
    from training.config.estimate import Device, Estimator
    from training.config.settings import Settings
    from training.config.task import TrainingTask
    from training.config.workload import Workload
    from training.run.loop import TrainingLoop
    from training.run.session import load_method

    chosen = {"batch_size": BATCH_SIZE, "max_length": MAX_LENGTH, "lora_rank": LORA_RANK, "precision": PRECISION}
    if case.method == "grpo":
        chosen |= {"samples": GRPO_SAMPLES, "max_new_tokens": GRPO_TOKENS, "beta": 0}
    tuning = "qlora" if case.is_quantized else "lora"
    settings = Settings.from_defaults(case.method, epochs=1, held_out=0, tuning=tuning, **chosen)
    spec = ModelSpec(name="model", kind="causal", source=ModelSource(location=str(model)))
    shape = loading.measure(spec.source)
    workload = Workload.from_sample(records, len(records), replace(shape, vocabulary=256), settings)  # byte tokens
    free_mb = torch.cuda.mem_get_info()[0] / 2**20 if ON_GPU else float("inf")
    plan = Estimator(settings, shape, workload, Device(ON_GPU, free_mb, True, 1)).plan()
    plan = replace(plan, checkpointing=plan.checkpointing or checkpointing)
    with tempfile.TemporaryDirectory() as directory:
        method = load_method(TrainingTask(settings, plan, Path(directory), spec, reward=score_brevity))
        examples = [example for record in records for example in method.encode(record)]
        for number, example in enumerate(examples):
            example.number = number
        loop = TrainingLoop(method)
        for step, start in enumerate(range(0, len(examples), BATCH_SIZE)):
            loop.run_step(examples[start : start + BATCH_SIZE], step, settings.learning_rate)
    return loop.history.seconds


def time_trl(model: Path, case: Case, records: list[Record], **options: Any) -> float:
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from training.model import nf4

    device = "cuda" if ON_GPU else "cpu"
    loading = nf4.build_load_options(DTYPE, device, ["lm_head"]) if case.is_quantized else {}
    network = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE, **{"device_map": device} | loading)
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return _run_trl_trainer(network, AutoTokenizer.from_pretrained(model), case, records, lora, **options)


def time_unsloth(model: Path, case: Case, records: list[Record], checkpointing: bool | str, **options: Any) -> float:
    from unsloth import FastLanguageModel

    network, tokenizer = FastLanguageModel.from_pretrained(
        str(model), MAX_LENGTH, DTYPE, case.is_quantized, use_gradient_checkpointing=checkpointing
    )
    network = FastLanguageModel.get_peft_model(
        network, LORA_RANK, lora_alpha=2 * LORA_RANK, use_gradient_checkpointing=checkpointing
    )
    options |= {"gradient_checkpointing": bool(checkpointing), "dataset_num_proc": 1}
    return _run_trl_trainer(network, tokenizer, case, records, None, **options)


def _run_trl_trainer(
    network: Any, tokenizer: Any, case: Case, records: list[Record], lora: Any, micro_batch: int, **options: Any
) -> float:
    import trl
    from datasets import Dataset

    from benchmarks.training_runs import StepClock
    from benchmarks.training_trl import build_rows

    rows_per_step, arguments = BATCH_SIZE, {}
    if case.method == "grpo":
        rows_per_step *= GRPO_SAMPLES
        options |= {"num_generations": GRPO_SAMPLES, "max_completion_length": GRPO_TOKENS, "beta": 0}
        arguments["reward_funcs"] = lambda completions, **_: [-len(reply["content"]) for [reply] in completions]
    else:
        options["max_length"] = None if options.get("padding_free") else MAX_LENGTH
    options |= {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows_per_step // micro_batch}
    options |= {"num_train_epochs": 1, "bf16": ON_GPU, "use_cpu": not ON_GPU, "optim": "adamw_torch_fused"}
    options |= {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    options.setdefault("gradient_checkpointing", False)
    clock = StepClock()
    with tempfile.TemporaryDirectory() as directory:
        getattr(trl, f"{case.method.upper()}Trainer")(
            model=network,
            args=getattr(trl, f"{case.method.upper()}Config")(directory, **options),
            train_dataset=Dataset.from_list(build_rows(case.method, records)),
            processing_class=tokenizer,
            peft_config=lora,
            callbacks=[clock],
            **arguments,
        ).train()
    return clock.seconds


def measure(run: Callable[..., float], models: Path, case: Case, settings: dict[str, Any]) -> dict[str, Any]:
    run(models / "warmup", case, case.make_records(1 if case.method == "grpo" else 3), **settings)
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = run(models / "full", case, case.make_records(case.steps), **settings)
    return {"seconds": seconds, "memory_gb": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0}


def main() -> None:
    trainer, models, *case_names = sys.argv[1:]
    run = {"Whetstone": time_whetstone, "TRL": time_trl, "Unsloth": time_unsloth}[trainer]
    if trainer == "Unsloth":
        importlib.import_module("unsloth")  # It patches transformers and TRL, so it comes before them.
    for name in case_names or CASES:
        for settings in SETTINGS[trainer].get(name, ()):
            try:
                with redirect_stdout(sys.stderr):
                    result = measure(run, Path(models), CASES[name], settings)
            except Exception as error:  # The report shows it, and the other runs go on.
                traceback.print_exc()
                result = {"error": f"{type(error).__name__}: {error}".partition("\n")[0][:200]}
            print(json.dumps({"trainer": trainer, "case": name, "settings": settings} | result), flush=True)


if __name__ == "__main__":
    main()
