"""llama.cpp through its batch interface, as its own server drives it, with no HTTP in between."""

import ctypes
import os
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from tempfile import NamedTemporaryFile

import gguf
import llama_cpp as llama
import numpy as np
import psutil
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from inference.protocol import Sampling

BATCH = 512
_quiet = llama.llama_log_callback(lambda *_: None)
Row = tuple[int, int, int, bool]  # token, position, sequence, whether its logits are requested


@dataclass
class _Stream:
    number: int
    tokens: list[int]
    limit: int
    sampler: object
    draft: list[int] = field(default_factory=list)


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        llama.llama_log_set(_quiet, None)
        llama.llama_backend_init()
        self._path, self._before = path, get_resident_bytes(os.getpid())
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        self._batch, self._threads, self._context = llama.llama_batch_init(BATCH, 0, 1), threads, None

    @property
    def memory_bytes(self) -> int:
        return get_resident_bytes(os.getpid()) - self._before

    def reset(self, tokens: int, sequences: int = 1, flash: bool = True, shared_cache: bool = True) -> None:
        if self._context:
            llama.llama_free(self._context)
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = tokens * sequences, sequences, BATCH
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type, options.kv_unified = int(flash), shared_cache
        self._context = llama.llama_init_from_model(self._model, options)
        self._decode([(0, 0, 0, True)])  # Its buffers are touched before the clock starts.
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)

    def close(self) -> None:
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def add_random_adapter(self, rank: int) -> None:
        """On all the blocks' linear layers, until the next `reset`."""
        base, random = gguf.GGUFReader(self._path), np.random.default_rng(0)
        with NamedTemporaryFile() as file:
            writer = gguf.GGUFWriter(file.name, base.fields["general.architecture"].contents())
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", rank)
            for tensor in base.tensors:
                if tensor.name.startswith("blk.") and tensor.tensor_type != gguf.GGMLQuantizationType.F32:
                    inputs, outputs = map(int, tensor.shape)
                    for half, shape in ("a", (rank, inputs)), ("b", (outputs, rank)):
                        writer.add_tensor(f"{tensor.name}.lora_{half}", random.normal(0, 0.01, shape).astype("f2"))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            adapter = llama.llama_adapter_lora_init(self._model, file.name.encode())
        listed = (llama.llama_adapter_lora_p_ctypes * 1)(adapter)
        llama.llama_set_adapters_lora(self._context, listed, 1, (ctypes.c_float * 1)(1))

    def read(self, tokens: list[int]) -> None:
        """Put the start of the first prompt in the cache."""
        self._decode([(token, i, 0, False) for i, token in enumerate(tokens)])

    def generate(self, prompts: list[list[int]], sampling: Sampling, cached: int = 0, lookup: int = 0) -> int:
        """The number of tokens written. What the prompts have in common is computed once, and `lookup` tokens are
        drafted from the text so far."""
        memory = llama.llama_get_memory(self._context)
        alike = list(takewhile(lambda column: len(set(column)) == 1, zip(*(p[:-1] for p in prompts), strict=False)))
        common = len(alike) if len(prompts) > 1 else cached
        llama.llama_memory_seq_rm(memory, 0, cached, -1)
        self._decode([(prompts[0][i], i, 0, False) for i in range(cached, common)])
        streams = [
            _Stream(i, list(p), len(p) + sampling.max_tokens, _create_sampler(sampling, i))
            for i, p in enumerate(prompts)
        ]
        for stream in streams[1:]:
            llama.llama_memory_seq_cp(memory, 0, stream.number, -1, -1)
        rows = [
            (s.tokens[i], i, s.number, i == len(s.tokens) - 1) for s in streams for i in range(common, len(s.tokens))
        ]
        if len(rows) > BATCH:  # Only the last batch's logits can be read, so the rows that need theirs go last.
            rows.sort(key=lambda row: row[3])
            self._decode(rows[:-BATCH])
            rows = rows[-BATCH:]
        writing = streams
        while writing:
            self._decode(rows)
            outputs = iter([i for i, row in enumerate(rows) if row[3]])
            writing = [s for s in writing if self._advance(s, [next(outputs) for _ in range(1 + len(s.draft))])]
            rows = []
            for stream in writing:
                last = len(stream.tokens) - 1
                if lookup:
                    llama.llama_memory_seq_rm(memory, stream.number, last, -1)
                    candidates = LlamaPromptLookupDecoding.find_candidate_pred_tokens(
                        np.array(stream.tokens), 3, lookup
                    )
                    stream.draft = candidates.tolist()
                rows += [(t, last + i, stream.number, True) for i, t in enumerate([stream.tokens[-1], *stream.draft])]
        return sum(len(stream.tokens) - len(prompt) for stream, prompt in zip(streams, prompts, strict=True))

    def compute_logits(self, tokens: list[int]) -> np.ndarray:
        self.reset(len(tokens))
        self._decode([(token, i, 0, True) for i, token in enumerate(tokens)])
        shape = len(tokens), llama.llama_vocab_n_tokens(self._vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape).copy()

    def _advance(self, stream: _Stream, outputs: list[int]) -> bool:
        for output, guess in zip(outputs, [*stream.draft, None], strict=True):
            stream.tokens.append(token := llama.llama_sampler_sample(stream.sampler, self._context, output))
            if len(stream.tokens) == stream.limit or llama.llama_vocab_is_eog(self._vocabulary, token):
                return False
            if token != guess:
                break
        return True

    def _decode(self, rows: list[Row]) -> None:
        batch = self._batch
        for start in range(0, len(rows), BATCH):
            batch.n_tokens = len(part := rows[start : start + BATCH])
            for i, row in enumerate(part):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if status := llama.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")


def get_resident_bytes(process: int) -> int:
    return psutil.Process(process).memory_info().rss


def _create_sampler(sampling: Sampling, index: int) -> object:
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    steps = [
        llama.llama_sampler_init_top_k(sampling.top_k),
        llama.llama_sampler_init_temp(sampling.temperature),
        llama.llama_sampler_init_top_p(sampling.top_p, 1),
        llama.llama_sampler_init_dist((sampling.seed or 0) + index),
    ]
    for step in steps if sampling.temperature else [llama.llama_sampler_init_greedy()]:
        llama.llama_sampler_chain_add(chain, step)
    return chain
