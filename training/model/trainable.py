"""The model under training: loading it from the original weights, the model it started as, and saving it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from inference.architecture import get_context_length
from inference.llm import adapters, loading, reward
from inference.llm.rollout import RolloutSampler, Sample
from inference.protocol import ModelSpec, Sampling
from inference.sources import fetch
from training.config.settings import Settings
from training.data.packing import Pack
from training.model import experts, fused, lora, nf4, sharding
from training.model.network import Network

HEADS = ("pooler", "pre_classifier", "head", "classifier", "score")  # what a classifier adds to its blocks
UNQUANTIZED_MODULES = ("lm_head", "embed_out", *HEADS)


def load_merged(spec: ModelSpec, dtype: Any, scoring: bool = False) -> Any:
    """A catalog model with its adapter added into its weights, before they are rounded to `dtype`."""
    model = _load(spec, torch.float32 if spec.adapter else dtype, scoring)
    if spec.adapter:
        adapters.merge(model, _read_adapter(model, spec))
        for parameter in model.parameters() if dtype != "auto" else ():
            parameter.data = parameter.data.to(dtype)  # Not the buffers: rotary frequencies need all their bits.
    return model


def _load(spec: ModelSpec, dtype: Any, scoring: bool, **options: Any) -> Any:
    load = reward.load_classifier if scoring else loading.load_model
    return load(spec.source, dtype, **options).requires_grad_(False)


def _read_adapter(model: Any, spec: ModelSpec) -> adapters.Adapter:
    return (
        adapters.read(fetch(spec.adapter), adapters.get_adaptable_shapes(model))
        if spec.adapter
        else adapters.Adapter("", {})
    )


class TrainableModel(Network):
    def __init__(
        self, spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device, sharded: bool = False
    ) -> None:
        self.spec, self.settings, self.dtype, self.device, self.sharded = spec, settings, dtype, device, sharded
        self.scoring = settings.description.makes == "reward"
        self.adapted: dict[str, lora.LoraLayer] = {}
        self._reference: Network | None = None
        torch.manual_seed(settings.seed)  # A new head is drawn while loading.
        model = self._load_full_weights().requires_grad_(True) if settings.tuning == "full" else self._load_adapted()
        self.heads = [name for name, _ in model.named_modules() if self.scoring and _is_head(name)]
        for name in self.heads:
            model.get_submodule(name).requires_grad_(True)
        if self.scoring and spec.kind != "reward":
            *_, last = (
                layer for layer in model.get_submodule(self.heads[-1]).modules() if isinstance(layer, nn.Linear)
            )
            nn.init.zeros_(last.weight)  # It starts with no opinion.
        super().__init__(self._move_to_device(model), loading.load_format(spec.source), dtype)
        if settings.needs_reference and not self.adapted:  # An adapter is switched off instead.
            self._reference = Network(self._move_to_device(self._load_full_weights()), self.chat, dtype)

    def _load_full_weights(self) -> Any:
        """Small updates need float32 weights. A model to be sharded is widened later, a block at a time."""
        return load_merged(self.spec, "auto" if self.sharded else torch.float32, self.scoring)

    def _load_adapted(self) -> Any:
        spec, settings = self.spec, self.settings
        model = self._load_quantized() if settings.tuning == "qlora" else _load(spec, self.dtype, self.scoring)
        fused.fuse_layers(model)
        for name, module in model.named_modules():
            if self.scoring and _is_head(name):
                module.float()
        parent_adapter = _read_adapter(model, spec)
        adapters.merge(model, adapters.Adapter("", {}, parent_adapter.replaced))
        self.adapted = lora.attach_adapters(model, settings.lora_rank, settings.seed, parent_adapter.layers)
        return model

    def _load_quantized(self) -> Any:
        """Load the frozen weights of QLoRA, in NF4."""
        architecture = loading.measure(self.spec.source)
        if architecture.quantization in loading.DEQUANTIZED_METHODS:  # transformers applies only one quantizer.
            model = _load(self.spec, self.dtype, self.scoring)
            nf4.quantize_linear_layers(model, self.dtype, self.device, UNQUANTIZED_MODULES)
        else:
            # Experts are quantized after loading, so they must not reach a GPU before.
            load_device = "cpu" if architecture.experts else self.device
            options = nf4.build_load_options(self.dtype, load_device, UNQUANTIZED_MODULES)
            model = _load(self.spec, self.dtype, self.scoring, **options)
        experts.quantize(model, self.device)
        for module in model.modules():
            # On some CPUs the first pass would repack 4-bit weights into a form that passes no gradient.
            module.support_avx512bf16_for_cpu = False
        return model

    def _move_to_device(self, model: Any) -> Any:
        if not self.sharded:
            return model.to(self.device)
        sharding.shard(model, self.device, self.dtype, all_weights=not self.adapted)
        return model

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def get_model_info(self) -> dict[str, Any]:
        return {
            "parameters": self.model.num_parameters(),
            "context_length": get_context_length(self.model.config),
            "chat_template": self.chat.has_template,
            "logprobs": not self.heads,
        }

    @contextmanager
    def switch_to_reference(self) -> Iterator[Network]:
        """Yield the reference model: the model as it was before this run, including earlier tuning."""
        for module in self.adapted.values():
            module.active = False
        try:
            with torch.no_grad():
                yield self._reference or self
        finally:
            for module in self.adapted.values():
                module.active = True

    def iter_reference_logits(self, pack: Pack) -> Iterator[Tensor]:
        """Yield the reference model's logits at the labels of each sequence.

        On a CPU the quantized rollout copy computes them, which is faster.
        """
        if self._rollouts.is_fused:
            parent_factors = {
                name: layer.parent_factors for name, layer in self.adapted.items() if layer.parent_factors
            }
            texts = [(sequence.ids.tolist(), int(sequence.reads[0])) for sequence in pack.sequences]
            yield from map(torch.from_numpy, self._rollouts.iter_logits(texts, parent_factors))
            return
        with self.switch_to_reference() as reference:
            states = reference.compute_hidden_states(pack)[pack.to_tensor(pack.rows)].split(pack.lengths)
        for sequence_states in states:
            with self.switch_to_reference() as reference:
                logits = reference.compute_logits(sequence_states)
            yield logits

    def generate_texts(
        self, prompts: list[list[int]], sampling: Sampling, n: int = 1
    ) -> list[list[tuple[list[int], str]]]:
        """The ids and the text of each answer that `sample` gives."""
        decode = partial(self.chat.tokenizer.decode, skip_special_tokens=True)
        return [
            [(sample.ids, decode(sample.ids)) for sample in samples] for samples in self.sample(prompts, sampling, n)
        ]

    def sample(
        self, prompts: list[list[int]], sampling: Sampling, n: int = 1, logprobs: bool = False
    ) -> list[list[Sample]]:
        """`n` answers to each prompt, sampled by the engine's code from the weights as they are."""
        layers = self.get_adapter_factors() if self._rollouts.needs_layers else None
        with self.enable_autocast():
            samples = self._rollouts.sample(prompts, sampling, n, layers, logprobs)
        if not self.settings.description.on_policy:
            del self._rollouts  # Training needs its memory.
        return samples

    def enable_vllm_rollouts(self, training_bytes: int) -> None:
        """Let `sample` use vLLM, where that fits beside `training_bytes`. See `Sample.token_logprobs`."""
        if self.adapted:
            rank = max(down.shape[-2] for down, _ in self.get_adapter_factors().values())
            self._rollouts.enable_vllm(rank, training_bytes)

    def get_adapter_factors(self) -> dict[str, adapters.Factors]:
        """All that the adapter, with the one that it started from, adds to the base model."""
        return {name: layer.get_factors() for name, layer in self.adapted.items()}

    @cached_property
    def _rollouts(self) -> RolloutSampler:
        """An adapted model is sampled on a quantized copy of its base, as it will be served."""
        quantize = "nf4" if self.settings.tuning == "qlora" else "int8"
        base = self.spec.model_copy(update={"adapter": None, "quantize": quantize})
        return RolloutSampler(self.model, self.chat.stop_ids, base if self.adapted and not self.sharded else None)

    def save(self, directory: Path) -> None:
        """The first rank writes. With a sharded model, every rank must call this."""
        weights = sharding.gather_state_dict(self.model) if self.sharded and not self.adapted else None
        if self.sharded and torch.distributed.get_rank():
            return
        if self.adapted:
            heads = {n: p for head in self.heads for n, p in self.model.get_submodule(head).named_parameters(head)}
            adapters.write(directory, self.get_adapter_factors(), self.spec.source, heads)
        else:
            self.model.save_pretrained(directory, state_dict=weights)
            self.chat.tokenizer.chat_template = self.chat.template or None  # the one that it was trained with
            self.chat.tokenizer.save_pretrained(directory)


def _is_head(name: str) -> bool:
    return name.count(".") <= 1 and name.rpartition(".")[2] in HEADS
