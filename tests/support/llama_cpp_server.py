"""A real llama.cpp server on loopback, with a tiny random model that is written here."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.requirements import require_program
from tests.support.servers import wait_until
from tests.support.tiny import TEMPLATE

CONTEXT = 256


def write_model(path):
    import gguf
    import numpy as np

    kind = gguf.TokenType
    vocabulary = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    vocabulary |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    unspoken = len(vocabulary)
    vocabulary |= {token: kind.NORMAL for letter in "abcdefghé" for token in (letter, "▁" + letter)}
    writer = gguf.GGUFWriter(path, "llama")
    width = 32
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(vocabulary))
    writer.add_token_types(list(vocabulary.values()))
    writer.add_token_scores([0.0] * len(vocabulary))
    writer.add_chat_template(TEMPLATE)

    random = np.random.default_rng(0)
    embedding, output = random.normal(0, 0.3, (2, len(vocabulary), width))
    # One feature is always on and counts against bytes and control tokens, so the model writes letters without end.
    embedding[:, 0], output[:, 0], output[:unspoken, 0] = 2, 0, -20
    tensors = {"token_embd": embedding, "output": output}
    tensors |= {name: np.ones(width) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        tensors[f"blk.0.{name}"] = random.normal(0, 0.05, (width, width))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def run_llama_cpp_server(directory, key):
    """Gives the URL of a server that calls its model "letters"."""
    write_model(directory / "letters.gguf")
    with serve_gguf(directory / "letters.gguf", "--alias", "letters", "--api-key", key) as url:
        yield url


def serve_gguf(path, *options):
    port = find_free_port()
    options = ["--host", "127.0.0.1", "--port", port, "-m", path, "-c", CONTEXT, "-np", 1, "-t", 1, *options]
    return run_server_process([require_program("llama-server"), *options], port, "/health", path.with_suffix(".log"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server_process(arguments, port, health_path, log, environment=None):
    """Runs a server and its children until the block ends, and gives its URL once it answers."""
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "env": environment, "start_new_session": True}
        process = subprocess.Popen(list(map(str, arguments)), **options)

    def is_ready():
        assert process.poll() is None, log.read_text(errors="replace")[-3000:]
        try:
            return httpx.get(url + health_path).is_success
        except httpx.TransportError:
            return False

    try:
        wait_until(is_ready)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
