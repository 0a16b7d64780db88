"""Masked language modelling, with next-sentence prediction as an option (Devlin et al. 2019, section 3.1)."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import regex
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from inference.encoder.bert import Bert, is_mlm_head_missing, load_weights
from inference.errors import Refused
from inference.llm import loading
from training.config.settings import SIZES
from training.config.task import TrainingTask
from training.data.examples import UnusableRecordError
from training.data.packing import Example, Pack, TokenSequence
from training.data.text import iter_texts, sample_mask_predictions, split_windows
from training.methods.base import Method
from training.model.bert import TrainableBert, create_bert_model, train_wordpiece_tokenizer
from training.model.ranks import Ranks
from training.records import Record, is_held_out

PREDICTED_FRACTION = 0.15  # of the tokens
MASKED_FRACTION, REPLACED_FRACTION = 0.8, 0.1  # of those; the rest are left as they are
FOLLOWS, UNRELATED = 0, 1  # BERT's labels for a pair
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")


class MaskedLanguageModelling(Method[TrainableBert]):
    """An example is a window of text. Its masks, and the second half of its pair, are drawn anew at every step."""

    units = {"loss": "tokens", "masked_accuracy": "tokens"}

    @classmethod
    def load_model(cls, task: TrainingTask, training: Sequence[Record], ranks: Ranks) -> TrainableBert:
        settings, spec = task.settings, task.model
        name = spec.name if spec else "The new model"
        if spec:
            tokenizer = loading.load_tokenizer(spec.source)
        else:
            tokenizer = train_wordpiece_tokenizer(iter_texts(training), SIZES[settings.from_scratch][2])
        if None in (tokenizer.mask_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id):
            raise Refused(f"The tokenizer of {name} lacks a mask, a class or a separator token.")
        auto_class = (
            transformers.AutoModelForPreTraining if settings.next_sentence else transformers.AutoModelForMaskedLM
        )
        torch.manual_seed(settings.seed)  # A head that the checkpoint lacks is drawn while loading.
        if spec is None or settings.from_scratch:
            model, missing = create_bert_model(settings, tokenizer, auto_class, iter_texts(training)), set[str]()
        else:
            config = loading.load_config(spec.source)
            if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
                raise Refused(f"{name} is a {config.model_type} model, which has no head for masked words.")
            if settings.next_sentence and config.model_type != "bert":
                raise Refused(f"{name} is a {config.model_type} model. Only BERT has a next-sentence head.")
            model, missing = load_weights(spec, auto_class, torch.float32)
        student = TrainableBert(Bert(name, model, tokenizer, set()), getattr(torch, task.plan.precision), ranks.device)
        student.new_head = is_mlm_head_missing(missing)
        return student

    def setup(self) -> None:
        special_tokens = 3 if self.settings.next_sentence else 2
        self.max_text_tokens = min(self.settings.max_length, self.student.encoder.context_length) - special_tokens
        # Second halves to draw unrelated ones from. Held-out text stays apart from the rest.
        self.second_halves: dict[bool, list[np.ndarray]] = {False: [], True: []}
        if self.settings.next_sentence:
            self.objective = {"masked_loss": 1.0, "next_sentence_loss": 1.0}
            self.units = {"masked_loss": "tokens", "masked_accuracy": "tokens"}
            self.units |= {"next_sentence_loss": "pairs", "next_sentence_accuracy": "pairs"}

    def encode(self, record: Record) -> Iterator[Example]:
        encode = self.student.tokenizer.encode
        texts = [ids for text in iter_texts([record]) if (ids := encode(text, add_special_tokens=False, verbose=False))]
        if not texts:
            raise UnusableRecordError("have no text")
        for ids in texts:
            for window in split_windows(len(ids), self.max_text_tokens):
                tokens = np.array(ids[window], np.int32)
                example = Example([TokenSequence(tokens, tokens[:0], tokens[:0])])
                if self.settings.next_sentence and len(ends := np.flatnonzero(self._ends_sentence[tokens[:-3]])):
                    cut = ends[np.abs(ends - len(tokens) / 2).argmin()] + 1
                    halves = self.second_halves[is_held_out(record, self.settings.held_out)]
                    example.extra = {"cut": cut, "halves": halves, "own": len(halves)}
                    halves.append(tokens[cut:])
                yield example

    @cached_property
    def _ends_sentence(self) -> np.ndarray:
        tokenizer = self.student.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        return np.array([bool(_SENTENCE_END.search(text)) for text in texts])

    def iter_notes(self) -> Iterator[str]:
        if self.student.new_head:
            yield "The model had no head for masked words, so part of the gain comes from learning a new one."
        if self.settings.next_sentence and len(self.second_halves[False]) < 2:
            raise Refused("Next-sentence prediction needs records that hold at least two sentences each.")

    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        """Held-out examples get the same masks before and after training."""
        seed = [self.settings.seed, 0 if step is None else step + 1]
        return [self._mask_example(example, np.random.default_rng([*seed, example.number])) for example in examples]

    def _mask_example(self, example: Example, random: np.random.Generator) -> Example:
        tokenizer, (parts, label) = self.student.tokenizer, self._sample_segments(example, random)
        separator, first = [tokenizer.sep_token_id], len(parts[0]) + 2
        ids = np.concatenate(
            [[tokenizer.cls_token_id], *(np.append(part, separator) for part in parts)], dtype=np.int32
        )
        ordinary = np.delete(np.arange(1, len(ids)), [first - 2, -1])
        reads = np.sort(random.permutation(ordinary)[: max(1, round(PREDICTED_FRACTION * len(ordinary)))])
        labels, draws = ids[reads], random.random(len(reads))
        others = random.integers(len(tokenizer), size=len(reads))
        ids[reads] = np.where(
            draws < MASKED_FRACTION,
            tokenizer.mask_token_id,
            np.where(draws < MASKED_FRACTION + REPLACED_FRACTION, others, labels),
        )
        extra = {"segments": np.arange(len(ids)) >= first, "label": label or 0}
        pairs = [] if label is None else [(0, 0)]  # only counted: the next-sentence measures are means over pairs
        return Example([TokenSequence(ids, reads, labels)], pairs, number=example.number, extra=extra)

    def _sample_segments(self, example: Example, random: np.random.Generator) -> tuple[list[np.ndarray], int | None]:
        """The window's one or two segments, and whether the second follows the first."""
        tokens, halves = example.sequences[0].ids, example.extra.get("halves", ())
        if len(halves) < 2:
            return [tokens], None
        first, second = np.split(tokens, [example.extra["cut"]])
        if random.random() < 0.5:
            return [first, second], FOLLOWS
        other = halves[(example.extra["own"] + random.integers(1, len(halves))) % len(halves)]
        return [first, other[: self.max_text_tokens - len(first)]], UNRELATED

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        segments = [example.extra["segments"] for example in examples]
        words, order = self.student.compute_logits(
            [t.ids for t in pack.sequences], segments, [t.reads for t in pack.sequences]
        )
        words = words.float()
        loss = pack.sum_per_sequence(functional.cross_entropy(words, pack.labels, reduction="none"))
        accuracy = pack.sum_per_sequence((words.amax(1) == words.gather(1, pack.labels[:, None])[:, 0]).float())
        if order is None:
            return {"loss": loss, "masked_accuracy": accuracy}
        labels, paired = pack.to_tensor([(example.extra["label"], len(example.pairs)) for example in examples]).T
        return {
            "masked_loss": loss,
            "masked_accuracy": accuracy,
            "next_sentence_loss": functional.cross_entropy(order.float(), labels, reduction="none") * paired,
            "next_sentence_accuracy": (order.argmax(1) == labels).float() * paired,
        }

    def sample_answers(self, records: Sequence[Record]) -> dict[str, str]:
        return sample_mask_predictions(self.student.encoder, records)
