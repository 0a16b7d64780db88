"""TRL's side of the training benchmark, which the tests also compare losses and gradients with."""

from pathlib import Path
from typing import Any

from training.model.lora import SCALE
from training.records import Record


def build_rows(method: str, records: list[Record]) -> list[dict[str, Any]]:
    """TRL has no rankings, so each becomes its pairs."""

    def build_completion(record: Record, index: int) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": record.responses[index].text}]

    if method == "sft":
        return [{"prompt": record.context, "completion": build_completion(record, 0)} for record in records]
    if method == "grpo":
        return [{"prompt": record.context} for record in records]
    if method == "kto":
        return [
            {"prompt": record.context, "completion": build_completion(record, index), "label": good}
            for record in records
            for index, good in record.labels()
        ]
    return [
        {
            "prompt": record.context,
            "chosen": build_completion(record, winner),
            "rejected": build_completion(record, loser),
        }
        for record in records
        for winner, loser in record.pairs()
    ]


def make_trainer(
    method: str, directory: Path, records: list[Record], output: Path, dtype: str = "float32", **options: Any
) -> Any:
    """With LoRA of rank 16 on every linear layer and expert, and none of the defaults that cost time on a CPU."""
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory, pad_token="<|endoftext|>")
    if method == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(
            directory, dtype=dtype, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    if method == "cpo":
        import trl.experimental.cpo as trl

        options["remove_unused_columns"] = False
    name = "Reward" if method == "reward" else method.upper()
    more = {"reward_funcs": options.pop("reward")} if method == "grpo" else {}
    fast = {
        "bf16": dtype == "bfloat16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
    }
    config = getattr(trl, f"{name}Config")(
        str(output), use_cpu=not torch.cuda.is_available(), report_to=[], disable_tqdm=True, **fast | options
    )
    task = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
    stacks = {
        name.split(".", 3)[3] for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name
    }
    experts = {"target_parameters": sorted(stacks)} if stacks else {}
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        train_dataset=Dataset.from_list(build_rows(method, records)),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=16 * SCALE, target_modules="all-linear", task_type=task, **experts),
        **more,
    )
