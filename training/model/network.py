"""A transformers model as the loop uses it: a pack goes in, and log-probabilities or scores come out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from inference.architecture import is_encoder
from inference.errors import Unsupported
from inference.llm import reward
from inference.llm.chat_format import ChatFormat
from inference.transformers_internals import get_attention_implementation, use_attention_implementation
from training.data.packing import Example, Pack, TokenSequence
from training.model import attention, llama_block
from training.model.batcher import is_out_of_memory
from training.model.logprobs import compute_label_logprobs, map_row_chunks
from training.model.recurrent import Mixers

# How a model refuses a tree: by our attention function, by the `tree` argument, or by the shape of the mask.
UNSUPPORTED_TREE_ERRORS = (NotImplementedError, TypeError, ValueError, RuntimeError)
log = logging.getLogger(__name__)


class Network:
    """The model stays in evaluation mode: dropout would make a model differ from its own reference."""

    def __init__(self, model: Any, chat: ChatFormat, dtype: torch.dtype) -> None:
        self.model, self.chat, self.dtype = model, chat, dtype
        self.device: torch.device = model.device
        self.checkpointing = False
        self.head = model.get_output_embeddings()  # None for a reward model
        config = model.config.get_text_config()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self.encoder = is_encoder(model.config)
        llama_block.fuse_blocks(model)
        self._mixers, self._default_attention = Mixers(model), get_attention_implementation(model.config)
        self.fallback_reason = ""  # why the last class of tree that was tried cannot be used
        self.tree_class = None if self.encoder else self._find_tree_class()
        self.shares_prefixes = self.tree_class is not None  # whether a pack is computed as one tree

    @contextmanager
    def enable_autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            yield

    def enable_checkpointing(self) -> None:
        """Gradient checkpointing: keep only each block's input, and compute the block again for its gradient."""
        self.checkpointing = True
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_checkpointed, layer.forward)

    def compute_hidden_states(self, pack: Pack) -> Tensor:
        """The last hidden states at `pack.nodes`: (nodes, width)."""
        with self.enable_autocast():
            return self._forward_tree(self.tree_class(pack)) if self.tree_class else self._forward_padded(pack)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        with self.enable_autocast():
            logits = self.head(hidden * self._scale).float()
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def compute_logprobs(self, pack: Pack, hidden: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        """Return the log-probability of each label of each sequence, in order.

        `labels` of shape (reads, k) replaces pack.labels.
        """
        hidden = self.compute_hidden_states(pack) if hidden is None else hidden
        labels = pack.labels if labels is None else labels
        rows, columns = pack.to_tensor(pack.rows), labels.reshape(len(labels), -1)
        if self._cap is None and self.head.bias is None:
            scaled, rows = (hidden * self._scale).to(self.dtype), rows.repeat_interleave(columns.shape[1])
            return compute_label_logprobs(scaled, self.head.weight, rows, labels.flatten()).view(labels.shape)

        def select_logprobs(states: Tensor, columns: Tensor) -> Tensor:
            return self.compute_logits(states).log_softmax(-1).gather(1, columns)

        return map_row_chunks(select_logprobs, len(self.head.weight), hidden[rows], columns).view(labels.shape)

    def compute_scores(self, pack: Pack) -> Tensor:
        """A reward model's score of each sequence."""
        if self.encoder:
            with self.enable_autocast():
                return reward.classify(self.model, [(sequence.ids, sequence.labels) for sequence in pack.sequences])
        return self.model.score(self.compute_hidden_states(pack).float())[pack.to_tensor(pack.rows), 0]

    @contextmanager
    def _enable_tree(self, tree: attention.Tree | None) -> Iterator[None]:
        """Inside, the layers that mix tokens follow the tree, if there is one."""
        implementation = attention.ATTENTION_IMPLEMENTATION if tree else self._default_attention
        self._mixers.tree = tree
        try:
            with use_attention_implementation(self.model.config, implementation):
                yield
        finally:
            self._mixers.tree = None

    def _run_checkpointed(self, forward: Any, *arguments: Any, **options: Any) -> Any:
        tree = self._mixers.tree

        def make_contexts() -> tuple[Any, Any]:
            return nullcontext(), self._enable_tree(tree)

        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        block = partial(forward, **options)
        return checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=make_contexts)

    def _forward_tree(self, tree: attention.Tree) -> Tensor:
        pack = tree.pack
        with self._enable_tree(tree):
            output = self.model.base_model(
                input_ids=pack.to_tensor(pack.ids)[None],
                position_ids=pack.to_tensor(pack.positions)[None],
                attention_mask=torch.ones(1, 1, 1, 1, device=self.device),  # With four dimensions, no other is made.
                use_cache=False,
                tree=tree,
            )
        return output.last_hidden_state[0].index_select(0, pack.to_tensor(pack.nodes))

    def _forward_padded(self, pack: Pack) -> Tensor:
        """Each sequence as a row. Padding comes after it, where a causal model does not look."""
        ids = pad_sequence([pack.to_tensor(sequence.ids) for sequence in pack.sequences], batch_first=True)
        states = self.model.base_model(ids, use_cache=False).last_hidden_state.flatten(0, 1)
        indices = np.empty(len(pack.nodes), np.int64)
        indices[pack.rows] = np.concatenate(
            [row * ids.shape[1] + sequence.reads for row, sequence in enumerate(pack.sequences)]
        )
        return states.index_select(0, pack.to_tensor(indices))

    @torch.no_grad()
    def _find_tree_class(self) -> type[attention.Tree] | None:
        """A tree is used only where it gives what the model gives by itself: not every layer can branch."""
        first, second = TokenSequence.from_scored_ids([11, 12, 13, 14]), TokenSequence.from_scored_ids([11, 15, 16])
        pack = Pack([Example([first, second])], self.device)
        with self.enable_autocast():
            unshared = self._forward_padded(Pack([Example([second])], self.device))[0]
            if self.head is not None:
                logits = self.model(pack.to_tensor(second.ids)[None], use_cache=False).logits[0, -1]
                if not self._is_close(self.compute_logits(unshared), logits):
                    raise Unsupported(
                        f"{self.model.config.model_type} models cannot be tuned: their output layer is unusual."
                    )
            for tree_class in attention.list_tree_classes(self.device):
                self.fallback_reason = self._check_tree(tree_class(pack), unshared)
                if not self.fallback_reason:
                    return tree_class
                log.warning("%s is not used for this model: %s", tree_class.__name__, self.fallback_reason)
        return None

    def _check_tree(self, tree: attention.Tree, expected: Tensor) -> str:
        """Return why `tree` does not give the hidden state `expected` for its second sequence, or "" if it does."""
        try:
            actual = self._forward_tree(tree)[tree.pack.rows[1]]
        except UNSUPPORTED_TREE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {error}"[:200]
        if tree.calls < self.model.config.get_text_config().num_hidden_layers:
            return "some layers do not use transformers' attention interface"
        return "" if self._is_close(actual, expected) else "the hidden states differ from those of a padded batch"

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        return bool(error < (1e-3 if self.dtype == torch.float32 else 0.1))
