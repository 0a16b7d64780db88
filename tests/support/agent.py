"""A tiny model that has memorized a tool loop and a greeting in Qwen3's format."""

from typing import Literal

import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM

from inference.llm.chat_format import ChatFormat, TemplateOptions
from inference.messages import make_assistant_message
from tests.support.templates import make_family_tokenizer, make_tool_call
from tests.support.tiny import save_tiny_model

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Weather", "parameters": PARAMETERS}}]
ASK = {"role": "user", "content": "Oslo and Rome?"}
HELLO = {"role": "user", "content": "Hello"}
LOOP = [
    ASK,
    make_assistant_message("", "Ask twice.", [make_tool_call("sky", city="Oslo"), make_tool_call("sky", city="Rome")]),
    {"role": "tool", "content": "snow"},
    {"role": "tool", "content": "sun"},
    make_assistant_message("Both known.", "Enough."),
]


class Forecast(BaseModel):
    city: Literal["Oslo", "Rome"]
    days: int = Field(ge=1, le=9)
    dry: bool


def save_agent(directory):
    tokenizer = make_family_tokenizer("qwen3")
    chat = ChatFormat(tokenizer)
    save_tiny_model(directory, vocab_size=len(tokenizer), eos_token_id=chat.end_of_turn)
    tokenizer.save_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory)
    sequences = chat.encode_training_sequences(LOOP, TemplateOptions(TOOLS)) + chat.encode_training_sequences(
        [HELLO, make_assistant_message("Hi!", "A greeting.")]
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(400):
        wrong = 0
        for ids, learned in sequences:
            inputs, mask = torch.tensor(ids), torch.tensor(learned[1:])
            logits = model(inputs[None, :-1]).logits[0, mask]
            losses = torch.nn.functional.cross_entropy(logits, inputs[1:][mask], reduction="none")
            losses.mean().backward()
            wrong += int((losses > 0.3).sum())
        if not wrong:
            break
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config.update(do_sample=True, top_k=1)
    model.save_pretrained(directory)
    return directory
