"""A model on a CPU, whose whole step is one program of compiled kernels."""

import sys
from weakref import WeakKeyDictionary

import numpy as np
from torch.nn.functional import pad

from inference.llm import adapters
from inference.llm.adapters import Adapter
from inference.llm.families.description import Decoder, Experts
from inference.llm.kernels.language import LANES
from inference.llm.kernels.lora import ENTRY_WORDS, RANK_STEP
from inference.llm.kernels.program import Program
from inference.llm.runners.base import Runner, Segment
from inference.llm.runners.batch import Batch, Capacity
from inference.llm.runners.decoder import DecoderStages
from inference.llm.runners.packer import Packer


class FusedRunner(Runner):
    def __init__(self, decoder: Decoder, packer: Packer, capacity: Capacity) -> None:
        self.blocks, self.state_slots = capacity.blocks, capacity.state_slots
        self.short_context = min((part.rope.short_context for part in decoder.attention), default=sys.maxsize)
        # With experts, a further row brings further weights, and it takes more rows to make full use of each weight.
        sparse = any(isinstance(part, Experts) for part in decoder.parts)
        self.max_rows, self.row_cost = (256, 0.5) if sparse else (128, 0.2 if packer.scheme.bits > 4 else 0.3)
        self._batch = Batch(self.max_rows, capacity)
        built = DecoderStages(decoder, packer, self._batch)
        self._program = Program(built.stages, packer.target, built.weight_bytes)
        self._caches, self._states, self._adapter_offsets = (
            list(built.caches.values()),
            built.states,
            built.adapter_offsets,
        )
        self._logits = built.logits[:, : decoder.skeleton.get_output_embeddings().out_features]
        self._shapes = adapters.get_adaptable_shapes(decoder.skeleton)
        self._adapter_tables: WeakKeyDictionary[Adapter, list[np.ndarray]] = WeakKeyDictionary()

    def forward(self, segments: list[Segment]) -> np.ndarray:
        self._batch.fill(segments, [self._get_adapter_table(s.adapter) if s.adapter else 0 for s in segments])
        self._program.run()
        return self._logits[: sum(segment.outputs for segment in segments)]

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[:, :, target] = cache[:, :, source]

    def copy_state(self, source: int, target: int) -> None:
        for state in self._states:
            state[target] = state[source]

    def _get_adapter_table(self, adapter: Adapter) -> int:
        """The address of what `low_rank` reads."""
        if adapter not in self._adapter_tables:
            adapter.check(self._shapes)
            table = np.zeros((len(self._adapter_offsets), ENTRY_WORDS), np.int64)
            arrays = [table]
            for name, (down, up) in adapter.layers.items():
                more = -down.shape[-2] % RANK_STEP
                halves = (pad(half.detach().float(), (0, -half.shape[-1] % LANES, 0, more)) for half in (down, up.mT))
                a, b = (half.contiguous().numpy() for half in halves)
                number, first_output = self._adapter_offsets[name]
                table[number] = a.ctypes.data, b.ctypes.data, a.shape[-2], first_output, b.shape[-1]
                arrays += a, b
            self._adapter_tables[adapter] = arrays
        return self._adapter_tables[adapter][0].ctypes.data
