"""The two ways to write records: over the topics of a task, and over the passages of a collection.

Each attempt has an index. Its topic or passage, its examples and its sampling seed follow from that index and the
job's seed, so a resumed job goes on where it stopped.
"""

import math
import random
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from django.db.models.functions import Length

from inference.errors import Refused
from inference.messages import Message
from inference.passages import Passage, split_passages, with_passages
from inference.protocol import Generate
from training.records import Record, Response
from webapp.documents import models as documents
from webapp.documents.retrieval import retrieve_passages
from webapp.generation import instructions
from webapp.generation.options import GenerateOptions
from webapp.generation.teacher import Teacher

PROMPT_TEMPERATURE, QUESTION_TEMPERATURE, ANSWER_TEMPERATURE = 0.9, 0.7, 0.0
MAX_PROMPT_TOKENS, MAX_QUESTION_TOKENS, MAX_TOPICS_TOKENS, MAX_VERDICT_TOKENS = 512, 96, 512, 64
EXAMPLES_PER_REQUEST = 3
RECORDS_PER_TOPIC, MAX_TOPIC_REQUESTS = 5, 40
MAX_CONSECUTIVE_QUESTIONS = 4  # about one passage
MIN_PASSAGE_CHARACTERS, MIN_SENTENCE_CHARACTERS = 100, 30
SENTENCE_END = re.compile(r"(?<=[a-z0-9)\]\"”][.!?])\s+|(?<=[。！？])|\n\n|\n(?=[-*|] )")

NO_PROMPT = "The teacher wrote no usable prompt"
NO_ANSWER = "The answer was truncated or degenerate"
NOT_RETRIEVED = "Search does not find the passage that the question was written from"
ANSWERABLE = "The documents answer a question that was meant to have no answer"


@dataclass(frozen=True)
class Draft:
    index: int
    record: Record  # without a response
    passage: Passage | None = None  # what its question was written from


class RecordSource(ABC):
    def __init__(self, options: GenerateOptions, teacher: Teacher, examples: Sequence[Record]) -> None:
        self.options, self.teacher, self.examples = options, teacher, examples
        self.dropped: Counter[str] = Counter()

    @abstractmethod
    def write_prompts(self, indexes: range) -> list[Draft]: ...

    @abstractmethod
    def build_answer_request(self, draft: Draft) -> tuple[Record, Generate]:
        """Return the record as it is to be stored, and the request for its answer."""

    def write_answers(self, drafts: Sequence[Draft]) -> list[Record]:
        prepared = [self.build_answer_request(draft) for draft in drafts]
        answers = self.teacher.complete([request for _, request in prepared])
        self.dropped[NO_ANSWER] += answers.count("")
        return [self._add_answer(record, text) for (record, _), text in zip(prepared, answers, strict=True) if text]

    def _add_answer(self, record: Record, text: str) -> Record:
        return replace(record, responses=[Response(text, model=self.teacher.target.reference)])

    def _make_random(self, index: int) -> random.Random:
        return random.Random(f"{self.options.seed} {index}")

    def _build_request(self, index: int, messages: list[Message], temperature: float, max_tokens: int) -> Generate:
        seed = self._make_random(index).getrandbits(31)
        return self.teacher.build_request(messages, temperature=temperature, max_tokens=max_tokens, seed=seed)

    def _sample_examples(self, index: int, count: int = EXAMPLES_PER_REQUEST) -> list[Record]:
        return self._make_random(index).sample(self.examples, min(count, len(self.examples)))

    def _sample_example_prompts(self, index: int, count: int = EXAMPLES_PER_REQUEST) -> list[str]:
        return [example.prompt for example in self._sample_examples(index, count)]

    def _make_record(self, index: int, prompt: str, **meta: object) -> Record:
        """Without a system prompt of its own, a record takes that of the first example that the teacher saw."""
        system = [Message(role="system", content=self.options.system_prompt)] if self.options.system_prompt else []
        for example in self._sample_examples(index)[:1]:
            system = system or [message for message in example.context if message["role"] == "system"]
        context = [*system, Message(role="user", content=prompt)]
        return Record(context, meta={"generated_by": self.teacher.target.reference, **meta})

    def _build_answer_context(self, draft: Draft, content: str, description: str) -> list[Message]:
        """Return the record's system prompt and `description`, then examples as earlier turns, then `content`."""
        system_texts = [message["content"] for message in draft.record.context if message["role"] == "system"]
        system_prompt = "\n\n".join(filter(None, [*system_texts, description]))
        messages = [Message(role="system", content=system_prompt)] if system_prompt else []
        for example in self._sample_examples(draft.index):
            answers = [example.responses[index].text for index, is_good in example.labels() if is_good]
            if any(answers) and [turn["role"] for turn in example.context].count("user") == 1:
                messages.append(Message(role="user", content=example.prompt))
                messages.append(Message(role="assistant", content=next(filter(None, answers))))
        return [*messages, Message(role="user", content=content)]


class TopicSource(RecordSource):
    topics: Sequence[str] = ()

    def write_topics(self) -> list[str]:
        topic_count = self.options.count / RECORDS_PER_TOPIC
        requests = []
        for index in range(min(math.ceil(topic_count / instructions.TOPICS_PER_REQUEST), MAX_TOPIC_REQUESTS)):
            example_prompts = self._sample_example_prompts(index, 2 * EXAMPLES_PER_REQUEST)
            messages = instructions.build_topics_request(self.options.description, example_prompts)
            requests.append(self._build_request(index, messages, PROMPT_TEMPERATURE, MAX_TOPICS_TOKENS))
        topics = [topic for reply in self.teacher.complete(requests) for topic in instructions.parse_topics(reply)]
        return list({topic.casefold(): topic for topic in topics}.values())

    def write_prompts(self, indexes: range) -> list[Draft]:
        topics = [self.topics[index % len(self.topics)] if self.topics else "" for index in indexes]
        requests = []
        for index, topic in zip(indexes, topics, strict=True):
            example_prompts = self._sample_example_prompts(index)
            messages = instructions.build_prompt_request(self.options.description, example_prompts, topic)
            requests.append(self._build_request(index, messages, PROMPT_TEMPERATURE, MAX_PROMPT_TOKENS))
        prompts = [instructions.parse_prompt(reply) for reply in self.teacher.complete(requests)]
        self.dropped[NO_PROMPT] += prompts.count("")
        return [
            Draft(index, self._make_record(index, prompt, topic=topic))
            for index, prompt, topic in zip(indexes, prompts, topics, strict=True)
            if prompt
        ]

    def build_answer_request(self, draft: Draft) -> tuple[Record, Generate]:
        messages = self._build_answer_context(draft, draft.record.prompt, self.options.description)
        request = self._build_request(draft.index, messages, ANSWER_TEMPERATURE, self.options.max_tokens)
        request, passages = self.teacher.target.prepare(request)  # A deployment may retrieve from its own collection.
        return replace(draft.record, context=with_passages(draft.record.context, passages)), request


class PassageSource(RecordSource):
    """A record's context holds the passages that a deployment with this collection would retrieve for its question."""

    def __init__(
        self, options: GenerateOptions, teacher: Teacher, examples: Sequence[Record], collection: documents.Collection
    ) -> None:
        super().__init__(options, teacher, examples)
        self.collection = collection
        current = documents.Passage.objects.filter(collection=collection, document__status="current").order_by("pk")
        substantial = current.alias(length=Length("text")).filter(length__gte=MIN_PASSAGE_CHARACTERS)
        self.passage_ids = list((substantial if substantial.exists() else current).values_list("pk", flat=True))
        if not self.passage_ids:
            raise Refused(f"The collection {collection} has no passages. Import files into it first.")
        random.Random(options.seed).shuffle(self.passage_ids)
        self.questions_per_passage = min(math.ceil(options.count / len(self.passage_ids)), MAX_CONSECUTIVE_QUESTIONS)
        if options.preview:
            self.questions_per_passage = 1

    def write_prompts(self, indexes: range) -> list[Draft]:
        passages = self._load_passages(indexes)
        replies = self.teacher.complete([self._build_question_request(*item) for item in passages.items()])
        questions = [instructions.parse_question(reply) for reply in replies]
        self.dropped[NO_PROMPT] += questions.count("")
        drafts = []
        for (index, passage), question in zip(passages.items(), questions, strict=True):
            if not question:
                continue
            is_answerable = self._is_answerable(index)
            record = self._make_record(index, question, source=passage.source, answerable=is_answerable)
            retrieved = retrieve_passages(self.collection.pk, record.context, self.teacher.owner)
            if is_answerable and passage.text not in [other.text for other in retrieved]:
                self.dropped[NOT_RETRIEVED] += 1
                continue
            drafts.append(Draft(index, replace(record, context=with_passages(record.context, retrieved)), passage))
        return self._drop_answerable(drafts)

    def write_answers(self, drafts: Sequence[Draft]) -> list[Record]:
        answered = super().write_answers([draft for draft in drafts if self._is_answerable(draft.index)])
        unanswerable = [draft.record for draft in drafts if not self._is_answerable(draft.index)]
        return [self._add_answer(record, self.options.no_answer_reply) for record in unanswerable] + answered

    def build_answer_request(self, draft: Draft) -> tuple[Record, Generate]:
        """The teacher reads only the passage that has the answer, which costs a third of the tokens."""
        assert draft.passage
        question = draft.record.prompt
        content = instructions.build_grounded_answer_request(draft.passage, question, self.options.description)
        messages = self._build_answer_context(draft, content, description="")
        return draft.record, self._build_request(draft.index, messages, ANSWER_TEMPERATURE, self.options.max_tokens)

    def _is_answerable(self, index: int) -> bool:
        """Unanswerable questions are spaced evenly, and the first attempt is one, so that a preview shows it."""
        share = self.options.unanswerable
        return math.ceil((index + 1) * share) == math.ceil(index * share)

    def _load_passages(self, indexes: range) -> dict[int, Passage]:
        ids = {
            index: self.passage_ids[index // self.questions_per_passage % len(self.passage_ids)] for index in indexes
        }
        rows = documents.Passage.objects.select_related("document").in_bulk(set(ids.values()))
        return {index: rows[pk].to_prompt_passage() for index, pk in ids.items() if pk in rows}

    def _build_question_request(self, index: int, passage: Passage) -> Generate:
        description, example_prompts = self.options.description, self._sample_example_prompts(index)
        if self._is_answerable(index):
            sentence = self._choose_sentence(index, passage)
            messages = instructions.build_question_request(passage, sentence, description, example_prompts)
        else:
            messages = instructions.build_unanswerable_request(passage, description, example_prompts)
        return self._build_request(index, messages, QUESTION_TEMPERATURE, MAX_QUESTION_TOKENS)

    def _choose_sentence(self, index: int, passage: Passage) -> str:
        """Successive questions about a passage take its sentences in a shuffled order."""
        sentences = [text.strip() for text in SENTENCE_END.split(passage.text) if len(text) >= MIN_SENTENCE_CHARACTERS]
        random.Random(self.options.seed).shuffle(sentences)
        visit = index // (self.questions_per_passage * len(self.passage_ids))
        question_number = visit * self.questions_per_passage + index % self.questions_per_passage
        return sentences[question_number % len(sentences)] if sentences else passage.text

    def _drop_answerable(self, drafts: list[Draft]) -> list[Draft]:
        """Keep an unanswerable question only if the teacher finds no answer in the passages retrieved for it."""
        requests = {}
        for draft in drafts:
            if not self._is_answerable(draft.index):
                messages = instructions.build_answerability_request(
                    *split_passages(draft.record.context[-1]["content"])
                )
                requests[draft.index] = self._build_request(draft.index, messages, 0, MAX_VERDICT_TOKENS)
        replies = self.teacher.complete(list(requests.values()))
        rejected = {
            index for index, reply in zip(requests, replies, strict=True) if not instructions.is_negative(reply)
        }
        self.dropped[ANSWERABLE] += len(rejected)
        return [draft for draft in drafts if draft.index not in rejected]
