"""The engine, through its server and client, beside llama.cpp at the same bit width and thread count.

    python -m benchmarks.engine TEXT --model MODEL int8 FILE.gguf [--model ...]

Each round takes a new part of TEXT, so nothing is found in the prefix cache. The first round tries llama.cpp with each
of its settings, and later rounds keep the fastest. Rates count the time for the prompt too. The best round is shown.

  samples   4 samples from one passage          first    the first token after a passage
  chats     8 short chats at once               stream   one short chat
  crowd     32 short chats at once              rewrite  correcting a text, which speculative decoding speeds up
  adapters  8 chats, each with its own LoRA     long     reading a long passage, and then one stream after it

llama.cpp cannot batch different adapters, so its rate for them is that of one chat with an adapter. With `--vllm`,
a second engine serves the same model through vLLM in float32, which adds about 3% to vLLM's own time.
"""

import argparse
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.engine_peer import LlamaCpp, get_resident_bytes
from inference.client import Client
from inference.llm import adapters
from inference.llm.chat_format import ChatFormat, Prompt
from inference.llm.loading import build_skeleton, load_config, load_format, load_model
from inference.protocol import Describe, Generate, ModelSource, ModelSpec, Sampling

TOPICS = ("tides", "bread", "glaciers", "chess", "bees", "railways", "paper", "volcanoes")
FLASH: list[dict[str, Any]] = [{"flash": True}, {"flash": False}]
RANK = 16


@dataclass
class Workload:
    prompts: list[Prompt]
    settings: list[dict[str, Any]]  # of llama.cpp
    sampling: Sampling
    n: int = 1
    cached: bool = False  # the prompt is read before the clock starts
    adapted: bool = False


def build_workloads(chat: ChatFormat, text: str, turn: int, sizes: argparse.Namespace) -> dict[str, Workload]:
    ids = chat.encode_text(" ".join(text[20_000 + 30_000 * turn :][: 6 * (sizes.long + 1000)].split()))

    def decode_passage(start: int, length: int) -> str:
        return chat.tokenizer.decode(ids[start : start + length])

    def build_chat_prompt(question: str) -> Prompt:
        return [{"role": "system", "content": f"{turn} is your number."}, {"role": "user", "content": question}]

    def build_essay_prompts(request: str, count: int) -> list[Prompt]:
        return [
            build_chat_prompt(f"{TOPICS[i % 8].title()}, {i}: {request} for a general reader.") for i in range(count)
        ]

    sampling = Sampling(temperature=0.7, top_k=40, top_p=0.9, max_tokens=sizes.tokens, seed=1)
    faulty = decode_passage(600, 120).replace(" the ", " teh ", 2).replace(" and ", " adn ", 1)
    correct = build_chat_prompt(f"Correct the spelling mistakes in this text, and change nothing else:\n\n{faulty}")
    batched, lookups = [*FLASH, {"flash": False, "shared_cache": False}], (0, 3, 7)
    return {
        "samples": Workload([decode_passage(0, sizes.passage)], FLASH, sampling, n=4),
        "chats": Workload(build_essay_prompts("write a long essay about them", 8), batched, sampling),
        "crowd": Workload(build_essay_prompts("describe them at length", 32), batched, sampling),
        "adapters": Workload(build_essay_prompts("tell all that is known of them", 8), FLASH, sampling, adapted=True),
        "first": Workload([decode_passage(300, sizes.passage)], FLASH, sampling.model_copy(update={"max_tokens": 1})),
        "stream": Workload([build_chat_prompt("Tell me a long story about a lighthouse.")], FLASH, sampling),
        "rewrite": Workload(
            [correct], [{"flash": False, "lookup": n} for n in lookups], Sampling(temperature=0, max_tokens=96)
        ),
        "long": Workload([decode_passage(800, sizes.long)], FLASH, sampling, cached=True),
    }


@contextmanager
def run_engine_process(threads: int, vllm_command: str = "") -> Iterator[tuple[Client, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    secret = secrets.token_hex()
    code = f"import os; from inference.server import main; main('127.0.0.1', {port}, os.environ['SECRET'], 2**40)"
    environment = os.environ | {"SECRET": secret, "OMP_NUM_THREADS": str(threads), "VLLM_COMMAND": vllm_command}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as process:
        try:
            client = Client([f"http://127.0.0.1:{port}"], secret)
            while client.get_status()[0]["error"] and process.poll() is None:
                time.sleep(0.1)
            yield client, process.pid
            client.release()
        finally:
            process.terminate()


def measure_rate(run: Callable[[], int]) -> float:
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def create_adapter_specs(spec: ModelSpec, directory: Path, count: int) -> list[ModelSpec]:
    """Return `count` specs, each with a random LoRA adapter on every linear layer of the blocks."""
    shapes = adapters.get_adaptable_shapes(build_skeleton(spec.source, load_config(spec.source)))
    linear = {name: shape for name, shape in shapes.items() if len(shape) == 2 and name != "lm_head"}
    layers = {name: (torch.randn(RANK, b) * 0.01, torch.randn(a, RANK) * 0.01) for name, (a, b) in linear.items()}
    directories = [directory / str(i) for i in range(count)]
    for adapter_directory in directories:
        adapters.write(adapter_directory, layers, spec.source)
    return [
        spec.model_copy(update={"adapter": ModelSource(location=str(adapter_directory))})
        for adapter_directory in directories
    ]


def time_engine(client: Client, specs: list[ModelSpec], workload: Workload) -> list[float]:
    """Return generated tokens per second, preceded by the prefill rate if the workload caches its prompt."""

    def run(sampling: Sampling, usage_field: str) -> int:
        requests = [
            Generate(model=specs[i % len(specs)], prompt=prompt, sampling=sampling, n=workload.n)
            for i, prompt in enumerate(workload.prompts)
        ]
        return sum(
            getattr(reply.finish, usage_field) for replies in client.complete_many(requests) for reply in replies
        )

    reading = [measure_rate(partial(run, Sampling(max_tokens=1), "prompt_tokens"))] if workload.cached else []
    return [*reading, measure_rate(partial(run, workload.sampling, "completion_tokens"))]


def time_peer(peer: LlamaCpp, chat: ChatFormat, workload: Workload, lookup: int = 0, **settings: bool) -> list[float]:
    prompts = [
        chat.encode_prompt(prompt) for prompt in workload.prompts[: 1 if workload.adapted else None]
    ] * workload.n
    peer.reset(max(map(len, prompts)) + workload.sampling.max_tokens + lookup, len(prompts), **settings)
    if workload.adapted:
        peer.add_random_adapter(RANK)
    cached = len(prompts[0]) - 1 if workload.cached else 0
    reading = [measure_rate(lambda: peer.read(prompts[0][:cached]) or cached)] if cached else []
    return [*reading, measure_rate(partial(peer.generate, prompts, workload.sampling, cached, lookup))]


def time_transformers(model: Any, chat: ChatFormat, workload: Workload) -> float:
    ids = torch.tensor([chat.encode_prompt(workload.prompts[0])])
    options = workload.sampling.model_dump(include={"temperature", "top_k", "top_p"})
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=True, **options)
    generate(max_new_tokens=2)
    return measure_rate(lambda: generate(max_new_tokens=workload.sampling.max_tokens).shape[1] - ids.shape[1])


def measure_memory_bandwidth() -> float:
    """Bytes read a second, by a sum over an array far larger than the CPU's caches."""
    numbers = torch.ones(2**27)
    return max(measure_rate(lambda: int(numbers.sum() > 0) * numbers.nbytes) for _ in range(5))


def compare_with_vllm(
    spec: ModelSpec,
    rounds: list[dict[str, Workload]],
    best_engine_rates: dict[str, list[float]],
    options: argparse.Namespace,
) -> None:
    spec = spec.model_copy(update={"dtype": "float32"})
    with run_engine_process(options.threads, options.vllm) as (client, _):
        time_engine(client, [spec], Workload(["Warm up."] * 2, [], Sampling(max_tokens=4)))
        for name in (name for name in best_engine_rates if not rounds[0][name].adapted):
            peer_rates = zip(
                *(time_engine(client, [spec], round_workloads[name]) for round_workloads in rounds), strict=True
            )
            for a, b in zip(best_engine_rates[name], map(max, peer_rates), strict=True):
                print(f"{name:8} engine {a:7.2f}/s  vLLM {b:7.2f}/s  ratio {a / b:.2f}", flush=True)


def compare(client: Client, spec: ModelSpec, peer: LlamaCpp, options: argparse.Namespace) -> None:
    chat, text = load_format(spec.source), options.text.read_text("utf-8-sig")
    rounds = [build_workloads(chat, text, turn, options) for turn in range(2 * options.rounds)]
    best_engine_rates = {}
    for name in options.works.split(","):
        engine_rates, peer_rates, settings = [], [], rounds[0][name].settings
        settings = settings if options.setting is None else [settings[min(options.setting, len(settings) - 1)]]
        with TemporaryDirectory() as directory:
            specs = create_adapter_specs(spec, Path(directory), len(TOPICS)) if rounds[0][name].adapted else [spec]
            for adapter_spec in specs:
                client.query(Describe(model=adapter_spec))
            for workload in (round_workloads[name] for round_workloads in rounds[: options.rounds]):
                engine_rates.append(time_engine(client, specs, workload))
                tried = [(time_peer(peer, chat, workload, **setting), setting) for setting in settings]
                peer_rates += [rates for rates, _ in tried]
                settings = [max(tried, key=lambda pair: pair[0][-1])[1]]
        for a, b in zip(
            map(max, zip(*engine_rates, strict=True)), map(max, zip(*peer_rates, strict=True)), strict=True
        ):
            print(f"{name:8} engine {a:7.2f}/s  llama.cpp {b:7.2f}/s  ratio {a / b:.2f}  {settings[0]}", flush=True)
        best_engine_rates[name] = list(map(max, zip(*engine_rates, strict=True)))
    if options.vllm:
        compare_with_vllm(spec, rounds[: options.rounds], best_engine_rates, options)
    if options.transformers:
        streams = [round_workloads["stream"] for round_workloads in rounds[options.rounds :]]
        engine_value = max(time_engine(client, [spec], workload)[0] for workload in streams)
        for dtype in torch.float32, torch.bfloat16:
            model = load_model(spec.source).to(dtype)
            slow = max(time_transformers(model, chat, workload) for workload in streams)
            print(
                f"stream   engine {engine_value:7.2f}/s  transformers, {dtype} {slow:.2f}/s  "
                f"ratio {engine_value / slow:.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a book")
    parser.add_argument("--model", nargs=3, action="append", required=True, metavar=("MODEL", "QUANTIZE", "GGUF"))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--works", default="samples,chats,first,stream,rewrite")
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--passage", type=int, default=256, help="tokens")
    parser.add_argument("--long", type=int, default=4000, help="tokens of the long passage")
    parser.add_argument("--setting", type=int, help="try only this one of llama.cpp's settings, counted from 0")
    parser.add_argument("--transformers", action="store_true", help="also time transformers.generate on one stream")
    parser.add_argument("--vllm", metavar="COMMAND", help="also time vLLM, started as by VLLM_COMMAND")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with run_engine_process(options.threads) as (client, process):
        print(f"memory bandwidth {measure_memory_bandwidth() / 1e9:.1f} GB/s")
        for location, quantize, gguf in options.model:
            spec = ModelSpec(name="model", kind="causal", source=ModelSource(location=location), quantize=quantize)
            print(location, client.query(Describe(model=spec)).serving_path, flush=True)
            with closing(LlamaCpp(Path(gguf), options.threads)) as peer:
                compare(client, spec, peer, options)
                engine_value, added = get_resident_bytes(process) >> 20, peer.memory_bytes >> 20
                print(f"memory   engine process {engine_value} MB  llama.cpp adds {added} MB", flush=True)
            client.release()


if __name__ == "__main__":
    main()
