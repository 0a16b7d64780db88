"""ELMo (Peters et al. 2018): a forward and a backward LSTM language model over words that are read by their spelling.

Its directory holds config.json, model.safetensors and vocab.txt, the words that it can predict, one on each line.
"""

import json
import unicodedata
from pathlib import Path
from typing import Self

import numpy as np
import regex
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from inference.encoder.base import Encoder, TokenPredictions
from inference.errors import Refused
from inference.ngram.prose import LETTER

MODEL_TYPE, FORMAT = "elmo", 1
UNKNOWN, START, END = SPECIAL = ["<unk>", "<s>", "</s>"]  # no token of a text, in which "<" stands alone
LAYERS = 2
CONTEXT_LENGTH = 2048  # an LSTM has no limit; this one bounds the work of a request
WORD_BYTES = 18  # a longer word is known by its beginning
CHARACTER_WIDTH = 16
_WORD_START, _WORD_END, _PADDING = 256, 257, 258  # the ids beyond those of bytes
_TOKEN = regex.compile(rf"(?V1){LETTER}+(?:['’]{LETTER}+)*|\S\p{{M}}*")


def tokenize(text: str) -> tuple[list[str], list[tuple[int, int]]]:
    """Words and marks in lower case, and their spans. In a script without spaces, each character is a word."""
    matches = list(_TOKEN.finditer(text))
    words = [unicodedata.normalize("NFC", match[0]).lower().replace("’", "'") for match in matches]
    return words, [match.span() for match in matches]


def is_elmo(directory: Path) -> bool:
    config = directory / "config.json"
    return config.is_file() and json.loads(config.read_bytes()).get("model_type") == MODEL_TYPE


class CharacterCnn(nn.Module):
    """A word's vector from its UTF-8 bytes: convolutions, max-pooling and a highway layer (Kim et al. 2016)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        filters = {1: width // 8, 2: width // 8, 3: width // 4, 4: width // 2, 5: width // 2}
        features = sum(filters.values())
        self.characters = nn.Embedding(_PADDING + 1, CHARACTER_WIDTH)
        self.convolutions = nn.ModuleList(nn.Linear(CHARACTER_WIDTH * n, count) for n, count in filters.items())
        self.norm = nn.LayerNorm(features)
        self.highway = nn.Linear(features, 2 * features)
        self.projection = nn.Linear(features, width)

    def forward(self, words: list[str]) -> Tensor:
        ids = np.full((len(words), WORD_BYTES + 2), _PADDING)
        for row, word in zip(ids, words, strict=True):
            spelling = [_WORD_START, *word.encode(errors="replace")[:WORD_BYTES], _WORD_END]
            row[: len(spelling)] = spelling
        characters = self.characters(torch.from_numpy(ids).to(self.characters.weight.device)).flatten(1)
        pooled = [  # A linear layer over sliding windows is a convolution, and faster on a CPU.
            layer(characters.unfold(1, CHARACTER_WIDTH * n, CHARACTER_WIDTH)).max(1).values
            for n, layer in enumerate(self.convolutions, 1)
        ]
        features = self.norm(torch.cat(pooled, 1))
        changed, gate = self.highway(features).chunk(2, 1)
        return self.projection(features + (gate - 1).sigmoid() * (changed.relu() - features))


class BiLm(nn.Module):
    """The two directions share the input layer and the softmax, which is adaptive (Grave et al. 2017)."""

    def __init__(self, vocabulary: list[str], width: int) -> None:
        super().__init__()
        self.vocabulary, self.width = vocabulary, width  # SPECIAL first, then by falling frequency
        self.ids = {word: i for i, word in enumerate(vocabulary)}
        self.words = CharacterCnn(width)
        self.forward_lstms, self.backward_lstms = (
            nn.ModuleList(nn.LSTM(width, width) for _ in range(LAYERS)) for _ in range(2)
        )
        cutoffs = [cutoff for cutoff in (512, 2048) if cutoff < len(vocabulary)] or [len(vocabulary) - 1]
        self.norm = nn.LayerNorm(width)
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(width, len(vocabulary), cutoffs, div_value=2, head_bias=True)
        self.unigram_logprobs = nn.Buffer(torch.zeros(len(vocabulary)))

    def forward(self, texts: list[list[str]]) -> list[tuple[Tensor, Tensor]]:
        """For the input layer and each LSTM layer, the forward and the backward states: (tokens, width) each.

        The tokens are those of all texts in turn, each between START and END.
        """
        numbers: dict[str, int] = {}  # Each distinct word goes through the convolutions once.
        tokens = [numbers.setdefault(word, len(numbers)) for text in texts for word in (START, *text, END)]
        device = self.unigram_logprobs.device
        inputs = self.words(list(numbers)).index_select(0, torch.tensor(tokens, device=device))
        lengths = torch.tensor([len(text) + 2 for text in texts], device=device)
        columns = torch.repeat_interleave(lengths)
        steps = torch.arange(len(tokens), device=device) - (lengths.cumsum(0) - lengths)[columns]
        shape, directions = (max(map(len, texts)) + 2, len(texts), self.width), []
        # Padding comes last in either direction, so it reaches no state that is used.
        for lstms, times in (self.forward_lstms, steps), (self.backward_lstms, lengths[columns] - 1 - steps):
            indices, states = times * len(texts) + columns, [inputs]
            hidden = inputs.new_zeros(shape[0] * shape[1], self.width).index_copy(0, indices, inputs).view(shape)
            for depth, lstm in enumerate(lstms):
                hidden = lstm(hidden)[0] + hidden if depth else lstm(hidden)[0]
                states.append(hidden.flatten(0, 1).index_select(0, indices))
            directions.append(states)
        return list(zip(*directions, strict=True))

    def compute_predictor_states(self, texts: list[list[str]]) -> tuple[Tensor, Tensor]:
        """For each word of the texts, the states that predict it from its left and from its right."""
        ahead, back = self(texts)[-1]
        is_word = [flag for text in texts for flag in (False, *[True] * len(text), False)]
        indices = torch.tensor(is_word, device=ahead.device).nonzero()[:, 0]
        return self.norm(ahead.index_select(0, indices - 1).float()), self.norm(
            back.index_select(0, indices + 1).float()
        )

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        weights = {name: tensor.detach().cpu().clone() for name, tensor in self.state_dict().items()}
        save_file(weights, directory / "model.safetensors")
        (directory / "vocab.txt").write_bytes("\n".join(self.vocabulary).encode())
        config = {"model_type": MODEL_TYPE, "format": FORMAT, "hidden_size": self.width}
        (directory / "config.json").write_text(json.dumps(config, indent=2))

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            config = json.loads((directory / "config.json").read_bytes())
            if config["format"] != FORMAT:
                raise Refused(
                    f"This ELMo is in format {config['format']}, and this release reads {FORMAT}. Upgrade it."
                )
            model = cls((directory / "vocab.txt").read_bytes().decode().split("\n"), config["hidden_size"])
            model.load_state_dict(load_file(directory / "model.safetensors"))
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise Refused(f"The ELMo in {directory} is damaged: {str(error)[:200]}") from None
        return model.eval()


class Elmo(Encoder):
    family = "ELMo"
    model: BiLm

    def __init__(self, name: str, model: BiLm) -> None:
        self.name, self.model, self.context_length = name, model, CONTEXT_LENGTH

    def fill_masks(self, segments: list[str], count: int) -> list[TokenPredictions]:
        """P(word | left) P(word | right) / P(word), which is exact if the two sides are independent given the word."""
        model, words, gaps = self.model, tokenize(segments[0])[0], []
        for segment in segments[1:]:
            gaps.append(len(words))
            words += [UNKNOWN, *tokenize(segment)[0]]
        self.check_length(len(words))
        left, right = (model.softmax.log_prob(states[gaps]) for states in model.compute_predictor_states([words]))
        probabilities = (left + right - model.unigram_logprobs).softmax(-1)[:, len(SPECIAL) :]
        best = probabilities.topk(min(count, probabilities.shape[1]))
        return [
            [(model.vocabulary[len(SPECIAL) + i], p) for i, p in zip(ids, values, strict=True)]
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def embed_sentences(self, texts: list[str], max_tokens: int | None = None) -> tuple[Tensor, int]:
        if max_tokens:
            texts = [text[: max((stop for _, stop in tokenize(text)[1][:max_tokens]), default=0)] for text in texts]
        mixed = [self.combine_layers(self.compute_layer_states(text)[0]) for text in texts]
        if not all(map(len, mixed)):
            raise Refused("One of the texts holds no words.")
        return torch.stack([vectors.mean(0) for vectors in mixed]), sum(map(len, mixed))

    def compute_layer_states(self, text: str) -> tuple[Tensor, list[tuple[int, int]]]:
        words, spans = tokenize(text)
        self.check_length(len(words))
        return torch.stack([torch.cat(pair, 1)[1:-1] for pair in self.model([words])]).float(), spans

    def combine_layers(self, layers: Tensor) -> Tensor:
        """The paper's weighted sum of normalized layers. No task has tuned the weights, so they are equal."""
        return functional.layer_norm(layers, layers.shape[-1:]).mean(0)
