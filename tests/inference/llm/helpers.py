import asyncio
from contextlib import closing

import torch

from inference.llm import backend
from inference.llm.kernels.targets import list_runnable_targets
from inference.llm.loading import load_model
from inference.llm.quantize import Matrix
from inference.protocol import Completion, Delta, ModelSource, ModelSpec


def make_spec(directory, adapter=None, **options):
    adapter = ModelSource(location=str(adapter)) if adapter else None
    defaults = {"name": "tiny", "kind": "causal", "dtype": "float32"}
    return ModelSpec(source=ModelSource(location=str(directory)), adapter=adapter, **defaults | options)


def pack(weight, scheme):
    matrix = Matrix.create_zeros(scheme, *weight.shape)
    matrix.write(0, weight, next(iter(list_runnable_targets().values())))
    return matrix


def open_backend(spec):
    return closing(backend.load(spec))


def complete(model, request):
    async def gather():
        return [event async for event in model.generate(request)]

    events = asyncio.run(gather())
    replies = []
    for index in range(request.n):
        *deltas, finish = [event for event in events if event.index == index]
        assert all(isinstance(delta, Delta) for delta in deltas)
        replies.append(Completion("".join(d.text for d in deltas), [t for d in deltas for t in d.tokens], finish))
    return replies


@torch.no_grad()
def compute_reference_logits(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].float()


def compute_reference_logprob(model, context, text):
    logprobs = compute_reference_logits(model, (context + text)[:-1])[-len(text) :].log_softmax(-1)
    return logprobs[range(len(text)), text].sum().item()


def save_adapter(base, directory, seed=1, **options):
    """Saves a random adapter with PEFT, and returns PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    settings = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear", "init_lora_weights": False} | options
    tuned = get_peft_model(load_model(ModelSource(location=str(base))), LoraConfig(**settings))
    tuned.save_pretrained(directory, save_embedding_layers=False)
    return tuned.eval()
