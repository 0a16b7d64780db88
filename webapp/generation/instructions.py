"""What the teacher is told, and how its replies are parsed."""

import re
from collections.abc import Sequence

from inference.messages import Message
from inference.passages import Passage, format_passages

MAX_EXAMPLE_CHARACTERS = 1_000
MAX_TOPIC_CHARACTERS = 120
TOPICS_PER_REQUEST = 15

LIST_MARKER = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")
LABEL = re.compile(r"\A\W{0,2}(?:question|(?:user |new )?message|user|prompt|q)\W{0,2}:\**\s*", re.IGNORECASE)
PREAMBLE = re.compile(r"\A(?:sure|certainly|here is|here['’]s)\b[^\n]*:\n+", re.IGNORECASE)
QUESTION_MARK = re.compile("[?？؟]")
QUOTED = re.compile(r'["“]([^"“”]*)["”]')


def build_topics_request(description: str, example_prompts: Sequence[str]) -> list[Message]:
    instruction = (
        f"List {TOPICS_PER_REQUEST} different topics that users could write to this assistant about. "
        "Write a few words for each, one topic on each line, and nothing else."
    )
    return _make_user_turn(_describe_task(description, example_prompts), instruction)


def build_prompt_request(description: str, example_prompts: Sequence[str], topic: str) -> list[Message]:
    return _make_user_turn(
        _describe_task(description, example_prompts),
        "Write one new, realistic message that a user could send to this assistant.",
        f"Its topic is: {topic}" if topic else "",
        "Write it as the user, with everything that is needed to answer it. Write only the message, and no answer.",
    )


def build_question_request(
    passage: Passage, sentence: str, description: str, example_prompts: Sequence[str]
) -> list[Message]:
    """Requests about one passage all start with it, so that they share the engine's prefix cache."""
    return _make_user_turn(
        format_passages([passage], _describe_task(description, example_prompts)),
        f"This is a fact from the document: {sentence}",
        "Write one short question that this fact answers. Name its subject, and do not mention the document. "
        "Write only the question.",
    )


def build_unanswerable_request(passage: Passage, description: str, example_prompts: Sequence[str]) -> list[Message]:
    return _make_user_turn(
        format_passages([passage], _describe_task(description, example_prompts)),
        "Think of a detail about this subject that is missing from the document. Write one short question that asks "
        "for that detail. Name its subject, and do not mention the document. Write only the question.",
    )


def build_answerability_request(passages: Sequence[Passage], question: str) -> list[Message]:
    instruction = "Do the documents state the answer to this question? Reply with only yes or no."
    return _make_user_turn(format_passages(passages, f"Question: {question}"), instruction)


def build_grounded_answer_request(passage: Passage, question: str, description: str) -> str:
    return _join(format_passages([passage], f"Answer from the document. {description}"), f"Question: {question}")


def _describe_task(description: str, example_prompts: Sequence[str]) -> str:
    examples = [f"<example>\n{prompt[:MAX_EXAMPLE_CHARACTERS]}\n</example>" for prompt in example_prompts]
    return _join(
        f"An assistant has this task: {description}" if description else "",
        "\n".join(["Users send the assistant messages like these:", *examples]) if examples else "",
    )


def _join(*paragraphs: str) -> str:
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph)


def _make_user_turn(*paragraphs: str) -> list[Message]:
    return [Message(role="user", content=_join(*paragraphs))]


def parse_topics(reply: str) -> list[str]:
    lines = [line for line in reply.splitlines() if line.strip()]
    items = [line[marker.end() :] for line in lines if (marker := LIST_MARKER.match(line))]
    topics = [line.replace("**", "").strip() for line in items or lines]
    return [topic[:MAX_TOPIC_CHARACTERS] for topic in topics if topic and not topic.endswith(":")]


def parse_prompt(reply: str) -> str:
    """Return the message without the preamble, label, tags or quotation marks that a teacher may put around it."""
    text = PREAMBLE.sub("", reply.strip())
    text = LABEL.sub("", text.removeprefix("<example>").removesuffix("</example>").strip())
    quoted = QUOTED.fullmatch(text)
    return quoted[1].strip() if quoted else text


def parse_question(reply: str) -> str:
    """Return the first line of `reply` that is a question, up to its last question mark, or an empty string."""
    for line in reply.splitlines():
        marker = LIST_MARKER.match(line)
        text = parse_prompt(line[marker.end() :] if marker else line)
        if marks := list(QUESTION_MARK.finditer(text)):
            return text[: marks[-1].end()].lstrip("*")
    return ""


def is_negative(reply: str) -> bool:
    return bool(re.match(r"\W*no\b", reply, re.IGNORECASE))
