"""The one way from messages to token ids and back, for serving and for training."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pydantic import ValidationError

from inference.chat.parser import ControlTokens, Region, ReplyParser
from inference.chat.reasoning import THINK_TAGS, Prefill, ReasoningSyntax
from inference.chat.template import DEFAULT_OPTIONS, ChatTemplate, TemplateOptions
from inference.errors import ContextFull, Unsupported
from inference.llm.detokenizer import Detokenizer
from inference.llm.tokenization import BREAK, TextEncoder, make_context_full_error
from inference.messages import Message, Tool, extract_reasoning, make_assistant_message
from inference.protocol import MODEL_DEFAULTS, Sampling, Token

__all__ = ["ChatFormat", "Prompt", "TemplateOptions", "count_common_prefix"]

Prompt = list[Message] | str


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids two sequences have in common at their start."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class ChatFormat:
    """Token ids as a model's chat template gives them, except that text which spells a control token stays text.

    A string is plain text to continue. So is a conversation when the model has no template.
    """

    def __init__(
        self, tokenizer: Any, stop_ids: Iterable[int] = (), generation_config: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self.sampling_defaults = _read_sampling_defaults(generation_config or {})
        self._declared_stops = {*stop_ids, tokenizer.eos_token_id} - {None}
        self._encoder = TextEncoder(tokenizer, self._declared_stops)

    # From messages to ids

    def get_template_options(self, messages: Iterable[Message], tools: Sequence[Tool] = ()) -> TemplateOptions:
        """Return the options under which `messages` are served: thinking is on exactly if one of them has reasoning.

        `thinking` stays None where that is the template's default, and if there is no message.
        """
        reasonings = [extract_reasoning(message).get("reasoning_content") for message in messages]
        if not reasonings or not self.has_template:
            return TemplateOptions(tools)
        if any(reasonings):
            return TemplateOptions(tools, None if self.jinja.thinks_by_default else True)
        return TemplateOptions(tools, False if self.jinja.expects_reasoning else None)

    def encode_prompt(
        self,
        prompt: Prompt,
        continue_last: bool = False,
        options: TemplateOptions = DEFAULT_OPTIONS,
        limit: int | None = None,
    ) -> list[int]:
        """The ids that a reply follows; never empty. With `continue_last`, the last message is left open.

        Raises ContextFull for more ids than `limit`, at a cost that depends on the limit and not on the prompt.
        """
        encode, within = self._encoder.encode, partial(self._encoder.check_length, limit=limit)
        if isinstance(prompt, str) or not prompt or not self.has_template:
            text = within(prompt if isinstance(prompt, str) else _format_as_text(prompt))
            ids = self.encode_text(text, opening=True) or [self.start_id]
        elif limit is not None and len(prompt) > limit:
            raise make_context_full_error(f"over {len(prompt):,}", limit)
        else:
            within("\n".join(extract_reasoning(message)["content"] for message in prompt))
            context, last = prompt[:-1], extract_reasoning(prompt[-1])
            if not continue_last:
                ids = encode(within(self.jinja.render_prompt(prompt, options)))
            elif last["role"] != "assistant" or not context:
                rendered = self.jinja.render([*context, last | {"content": last["content"] + BREAK * 2}], options)
                ids = encode(within(rendered.partition(BREAK * 2)[0]))
            elif last.get("tool_calls"):
                raise Unsupported("A reply that has called a tool cannot be continued. Send the tool's result.")
            else:
                ids = self.encode_prompt(context, False, options, limit)
                if within(last.get("reasoning_content", "")) or last["content"].strip():
                    ids += self.encode_response(context, last, False, options)
        if limit is not None and len(ids) > limit:
            raise make_context_full_error(f"{len(ids):,}", limit)
        return ids

    def encode_response(
        self, context: Prompt, reply: Message | str, complete: bool = True, options: TemplateOptions = DEFAULT_OPTIONS
    ) -> list[int]:
        """The ids that follow `prompt(context)`. A complete response ends with the token that ends it in serving."""
        message = make_assistant_message(reply) if isinstance(reply, str) else reply
        if isinstance(context, str) or not context or not self.has_template:
            ids, end = self.encode_text(_format_as_text([message])), self.tokenizer.eos_token_id
        else:
            prompt = self.jinja.render_prompt(context, options)
            text = self.jinja.render_reply(context, prompt, extract_reasoning(message), options, complete)
            ids = self._encoder.encode(text, before=prompt)
            at = next((i for i, token in enumerate(ids) if token in self.stop_ids), None)
            default = self._end_of_call if message.get("tool_calls") else self.end_of_turn
            ids, end = ids[:at], default if at is None else ids[at]
        return [*ids, end] if complete and end is not None else ids

    def encode_training_sequences(
        self,
        messages: list[Message],
        options: TemplateOptions = DEFAULT_OPTIONS,
        complete: bool = True,
        masked_turns: Container[int] = (),
    ) -> list[tuple[list[int], list[bool]]]:
        """Return (ids, loss mask) sequences that hold each assistant turn once, after the prompt it is served with.

        The turns at the indices `masked_turns` are context only. Thinking is on for a turn with reasoning and off for
        any other. Turns share a sequence while each prompt begins with the turn before it; a template that drops
        earlier reasoning gives several sequences with common prefixes. `complete` is about the last message.
        """
        sequences: list[tuple[list[int], list[bool]]] = []
        for index, message in enumerate(messages):
            is_last = index == len(messages) - 1
            if message["role"] != "assistant" or index in masked_turns or not (index or is_last):
                continue
            context = messages[:index]
            turn_options = replace(options, thinking=self.get_template_options([message]).thinking)
            prompt = self.encode_prompt(context, options=turn_options)
            reply = self.encode_response(context, message, complete if is_last else self.has_template, turn_options)
            continues_previous = sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]
            loss_mask = sequences.pop()[1] if continues_previous else []
            loss_mask += [False] * (len(prompt) - len(loss_mask)) + [True] * len(reply)
            sequences.append((prompt + reply, loss_mask))
        return sequences

    def encode_conversation(self, messages: list[Message], options: TemplateOptions = DEFAULT_OPTIONS) -> list[int]:
        """A finished conversation, to the template's last token, as reward models read it."""
        if not self.has_template or not messages:
            return self.encode_prompt(messages)
        return self._encoder.encode(self.jinja.render(messages, options))

    def truncate_prompt(
        self,
        messages: list[Message],
        limit: int,
        continue_last: bool = False,
        options: TemplateOptions = DEFAULT_OPTIONS,
    ) -> tuple[list[int], int]:
        """A prompt of at most `limit` ids, and how many of the oldest messages went. The system prompt stays."""
        with suppress(ContextFull):
            return self.encode_prompt(messages, continue_last, options, limit), 0
        system = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
        starts = [system] + [i for i in range(system + 1, len(messages)) if messages[i]["role"] == "user"]

        def encode_from(start: int) -> list[int]:
            return self.encode_prompt(messages[:system] + messages[start:], continue_last, options, limit)

        def is_within_limit(start: int) -> bool:
            with suppress(ContextFull):
                return bool(encode_from(start))
            return False

        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=is_within_limit)]
        return encode_from(start), start - system

    def encode_text(self, text: str, opening: bool = False) -> list[int]:
        """The ids of plain text. An `opening` gets the BOS token, where the model uses one."""
        return (self._encoder.bos if opening else []) + self._encoder.encode_plain(text)

    def encode_document(self, text: str) -> list[int]:
        """The ids of a plain-text document, after the token that starts one."""
        return [self.start_id, *self.encode_text(text)]

    # From ids to a message

    def detect_prefill(self, prompt: list[int]) -> Prefill:
        """Whether a prompt's last tokens open a thought, close one, or do neither."""
        return self.reasoning_syntax.prefill(self.tokenizer.decode(prompt[-48:])) if self.has_template else "none"

    def create_parser(
        self, prompt: list[int], tools: Sequence[Tool] = (), continued: Region | None = None
    ) -> ReplyParser:
        """For the reply to a conversation. `continued` is the region in which its last message was left open."""
        prefill = self.detect_prefill(prompt)
        region = continued or ("reasoning" if prefill == "open" else "header")
        calls = self.jinja.calls if self.has_template else None
        return ReplyParser(
            self.reasoning_syntax, self._controls, calls, tools, region, not continued and prefill != "none"
        )

    def get_symbol(self, token: int) -> str:
        """What the parser is fed for a control token, in place of its text. Empty for any other token."""
        return self._symbols.get(token, "")

    def parse(self, prompt: list[int], reply: list[int], options: TemplateOptions = DEFAULT_OPTIONS) -> Message:
        """The message that the ids of a whole reply stand for."""
        parser = self.create_parser(prompt, options.tools)
        detokenizer = Detokenizer(self.tokenizer, [] if self.has_template else prompt)
        texts = [self.get_symbol(token) or detokenizer.add(token) for token in reply if token not in self.stop_ids]
        parts = parser.feed(Token("".join(texts), 0.0)), parser.finish()
        answer = "".join(token.text for part in parts for token in part.answer)
        return make_assistant_message(answer, "".join(part.reasoning for part in parts), parser.tool_calls)

    # What the tokenizer and its template are like

    @cached_property
    def jinja(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._encoder.escape)

    @property
    def template(self) -> str:
        """The Jinja template that is served and trained: the model's own, with tools added where it lacks them."""
        return self.jinja.source if self.has_template else ""

    @property
    def reasoning_syntax(self) -> ReasoningSyntax:
        return self.jinja.reasoning_syntax if self.has_template else THINK_TAGS

    @property
    def start_id(self) -> int:
        """What the first token of a text is predicted from."""
        return self._encoder.start_id

    @cached_property
    def end_of_turn(self) -> int:
        """The control token that ends an answer."""
        last, replied_to, _ = self._endings
        common = last[: count_common_prefix(last, replied_to)]
        declared = [token for token in common if token in self._declared_stops]
        # Of several in a row, the others close parts of the turn. A template with none lets the next turn's mark do it.
        ends = (
            declared
            or self._filter_control_ids(common)[::-1]
            or self._filter_control_ids(last)
            or self._filter_control_ids(replied_to)
        )
        return ends[0] if ends else self.tokenizer.eos_token_id

    @property
    def before_end_of_turn(self) -> list[int]:
        """The tokens with which a few templates close an answer, before the one that ends the turn."""
        last = self._endings[0]
        return self._filter_control_ids(last[: last.index(self.end_of_turn)]) if self.end_of_turn in last else []

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which a reply ends."""
        return frozenset({*self._declared_stops, self.end_of_turn, self._end_of_call} - {None})

    @property
    def control_tokens(self) -> dict[str, int]:
        return self._encoder.control_tokens

    @cached_property
    def _endings(self) -> list[list[int]]:
        return (
            [self._encoder.encode(text) for text in self.jinja.probe_turn_endings()]
            if self.has_template
            else [[], [], []]
        )

    @cached_property
    def _end_of_call(self) -> int:
        """The first control token after a call that is no part of the call's own syntax."""
        if not self.has_template or not (calls := self.jinja.calls):
            return self.end_of_turn
        call_syntax_ids = self._encoder.encode(calls.argument + calls.text_argument + calls.tail + calls.end)
        return next(
            (token for token in self._filter_control_ids(self._endings[2]) if token not in call_syntax_ids),
            self.end_of_turn,
        )

    def _filter_control_ids(self, ids: list[int]) -> list[int]:
        controls = set(self.control_tokens.values())
        return [token for token in ids if token in controls]

    @cached_property
    def _controls(self) -> ControlTokens:
        marks = f"{self.reasoning_syntax} {self.jinja.calls if self.has_template else ''}"
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        used = {spelling for spelling in self.control_tokens if spelling in marks}
        return ControlTokens(used, hidden=used & special)

    @cached_property
    def _symbols(self) -> dict[int, str]:
        return {self.control_tokens[spelling]: symbol for spelling, symbol in self._controls.symbols.items()}


def _format_as_text(messages: list[Message]) -> str:
    """A reply runs on from the text before it, and every other turn starts a paragraph."""
    if any(message.get("tool_calls") for message in messages):
        raise Unsupported("The model has no chat template, so it cannot use tools.")
    parts = []
    for i, message in enumerate(messages):
        reasoning_text = THINK_TAGS.write(reasoning) if (reasoning := message.get("reasoning_content")) else ""
        parts.append(("" if message["role"] == "assistant" or i == 0 else "\n\n") + reasoning_text + message["content"])
    return "".join(parts)


def _read_sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    defaults = {}
    for name in MODEL_DEFAULTS:
        if generation_config.get(name) is not None:
            with suppress(ValidationError):  # such as top_k -1, for "off"
                defaults[name] = getattr(Sampling.model_validate({name: generation_config[name]}), name)
    return defaults
