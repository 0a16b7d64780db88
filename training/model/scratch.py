"""A small Llama-style model with random weights, for pretraining from nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from training.config.settings import Settings
from training.config.workload import build_new_architecture

END_TOKEN = "<|endoftext|>"
HEAD_WIDTH = 64
# It gives a new model a way to tell turns apart, once SFT has taught it one.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>' + m['content'] + '<|endoftext|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)


def create_random_model(
    directory: Path, settings: Settings, texts: Iterable[str], tokenizer_source: ModelSpec | None
) -> ModelSpec:
    """Save a new model in directory. It takes the tokenizer of `tokenizer_source`, or else trains one on `texts`."""
    vocabulary = build_new_architecture(settings).vocabulary
    tokenizer = (
        loading.load_tokenizer(tokenizer_source.source) if tokenizer_source else _train_tokenizer(texts, vocabulary)
    )
    shape = build_new_architecture(settings, len(tokenizer))
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.width // HEAD_WIDTH,
        max_position_embeddings=shape.context,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(settings.seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return ModelSpec(name="the new model", kind="causal", source=ModelSource(location=str(directory)))


def _train_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Byte-level BPE, so that no text is ever unknown."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END_TOKEN, "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=END_TOKEN, eos_token=END_TOKEN, chat_template=TEMPLATE
    )
