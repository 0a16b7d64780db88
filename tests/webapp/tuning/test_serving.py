"""What is tuned here is what is then served and exported."""

import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inference.llm.chat_format import ChatFormat
from inference.protocol import Continuation, Score
from tests.support.servers import serve_app
from tests.support.templates import make_family_tokenizer
from tests.support.tiny import save_tiny_model
from tests.support.tuning import make_loop, make_prompt, make_spec
from training.data.packing import Pack
from training.records import Record, Response
from webapp.accounts import keys
from webapp.asgi import application
from webapp.catalog import actions as catalog

TOOLS = [{"type": "function", "function": {"name": "sky", "description": "", "parameters": {"type": "object"}}}]


def make_conversation(city):
    """In OpenAI's fine-tuning format."""
    call = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": json.dumps({"city": city})}}
    return [
        *make_prompt(f"{city}?"),
        {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "snow"},
        {"role": "assistant", "content": "Cold.", "reasoning_content": "Snow."},
    ]


@pytest.mark.django_db(transaction=True)
def test_a_tuned_model_calls_its_tool_with_its_thought_apart(
    tuning_site, command, run_jobs, real_engine, users, tmp_path
):
    tokenizer = make_family_tokenizer("qwen3")
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.15}
    save_tiny_model(tmp_path / "base", eos_token_id=ChatFormat(tokenizer).end_of_turn, **shape)
    tokenizer.save_pretrained(tmp_path / "base")
    catalog.register("base", "causal", location=str(tmp_path / "base"), quantize="none")
    (data := tmp_path / "agent.jsonl").write_text(json.dumps({"messages": make_conversation("Oslo"), "tools": TOOLS}))
    command("dataset", "import", "agent", data)
    options = "--epochs 120 --learning-rate 0.01 --held-out 0"
    command("train", "sft", "--model", "base", "--dataset", "agent", "--name", "agent", *options.split())
    assert run_jobs()[0].error == ""

    key = keys.create(users.admin, "test")
    with serve_app(application) as url, openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        request = {"model": "agent", "tools": TOOLS, "temperature": 0, "max_tokens": 99}
        first = client.chat.completions.create(messages=make_prompt("Oslo?"), **request).choices[0]
        [call] = first.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "snow"}
        last = client.chat.completions.create(
            messages=[*make_prompt("Oslo?"), first.message, result], **request
        ).choices[0]
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Look.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", {"city": "Oslo"})
    assert (last.message.reasoning_content, last.message.content) == ("Snow.", "Cold.")

    for directory, options in (tmp_path / "adapter", ()), (tmp_path / "merged", ("--merge",)):
        command("model", "export", "agent", directory, *options)
        tokenizer, model = AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory)
        prompt = tokenizer.apply_chat_template(
            make_prompt("Oslo?"), TOOLS, add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt, max_new_tokens=99, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == (
            '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call>'
            "<|im_end|>"
        )


def test_a_qlora_result_is_served_on_the_weights_that_it_was_tuned_on(trained, real_engine, tmp_path):
    base = save_tiny_model(tmp_path / "base", hidden_size=128, initializer_range=0.1)
    catalog.register("base", "causal", location=str(base), quantize="int8")
    spec = trained("sft", "answers", "new", "--tuning", "qlora", model="base").to_spec()
    record = Record(make_prompt("Who naps?"), [Response("The cat naps in the sun, and the dog digs.")])
    tuned = make_spec(base).model_copy(update={"adapter": spec.adapter})
    loop, examples = make_loop("sft", tuned, [record], tmp_path, tuning="qlora")
    with loop.method.student.switch_to_reference() as student:
        expected = student.compute_logprobs(Pack(examples, student.device))[:-1]

    def measure_error(spec):
        items = [Continuation(context=record.context, text=record.responses[0].text)]
        [scored] = real_engine.query(Score(model=spec, items=items, logprobs=0))
        return (torch.tensor([token.logprob for token in scored.tokens]) - expected).norm()

    assert (
        spec.quantize == "nf4"
        and measure_error(spec) < measure_error(spec.model_copy(update={"quantize": "int8"})) / 1.5
    )
