"""What every backend for a causal language model shares: checking and rendering a request, and reading the reply."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from llguidance import LLTokenizer

from inference.backend import Backend
from inference.chat.grammar import GrammarBuilder
from inference.chat.parser import Region, ReplyParser
from inference.errors import ContextFull, Refused, Unsupported
from inference.llm.chat_format import ChatFormat, TemplateOptions
from inference.llm.constraints import Constraint, GrammarBudget, build_grammar_tokenizer
from inference.llm.detokenizer import Detokenizer
from inference.llm.reply_stream import ReplyStream
from inference.llm.scoring import ScoringInput
from inference.llm.words import WordQueries
from inference.messages import extract_reasoning
from inference.ngram.queries import Complete, Completions, Correct, Correction
from inference.owners import OwnerThreads
from inference.protocol import Count, Finish, Generate, Priority, Query, Sampling

T = TypeVar("T")


@dataclass
class PreparedRequest:
    """A request as a runner needs it."""

    request: Generate
    chat: ChatFormat
    options: TemplateOptions
    prompt: list[int]
    dropped_messages: int
    sampling: Sampling  # with the model's defaults
    grammar: str | None = None  # for llguidance; it covers the reasoning too
    constraint: Constraint | None = None  # the grammar, compiled

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.chat.stop_ids

    def create_reply_stream(self, index: int) -> ReplyStream:
        prompt, continued = self.request.prompt, self._get_continued_region()
        if isinstance(prompt, str):
            parser = ReplyParser(region="answer")
        else:
            parser = self.chat.create_parser(self.prompt, self.options.tools, continued)
        continues_text = continued or isinstance(prompt, str) or not self.chat.has_template
        detokenizer = Detokenizer(self.chat.tokenizer, self.prompt if continues_text else [])
        finish = Finish(index, "length", len(self.prompt), dropped_messages=self.dropped_messages)
        return ReplyStream(self.request, self.chat, detokenizer, parser, finish)

    def _get_continued_region(self) -> Region | None:
        """The part of the last message in which the reply goes on."""
        if isinstance(self.request.prompt, str) or not self.request.prompt or not self.request.continue_last:
            return None
        last = extract_reasoning(self.request.prompt[-1])
        if last["content"].strip():
            return "answer"
        return (
            "reasoning" if last.get("reasoning_content") and self.chat.detect_prefill(self.prompt) != "closed" else None
        )


class TextBackend(Backend):
    """A subclass runs the model: it feeds each sample's token ids to `Prepared.reply`."""

    def __init__(self, chat: ChatFormat, context_length: int) -> None:
        self.chat, self.context_length = chat, context_length
        self._preparing = OwnerThreads()
        self._grammar_budgets: dict[str, GrammarBudget] = defaultdict(GrammarBudget)  # by owner
        self._words = WordQueries(chat, context_length, self.read_logits)

    async def prepare_fairly(self, request: Generate) -> PreparedRequest:
        return await self.run_for_owner(request.owner, lambda: self.prepare(request))

    async def run_for_owner(self, owner: str, work: Callable[[], T]) -> T:
        """Run `work` on a thread, one call of each owner at a time, so that nobody waits behind another's queue."""
        return await self._preparing.run(owner, work)

    def prepare(self, request: Generate) -> PreparedRequest:
        options = self._build_template_options(request)
        prompt, dropped = self._encode_prompt(request, options)
        sampling = request.sampling.apply_defaults(request.model.merge_sampling_defaults(self.chat.sampling_defaults))
        if sampling.logit_bias and (token := max(sampling.logit_bias)) >= len(self.chat.tokenizer):
            raise Refused(f"'logit_bias' names the token {token}, which {request.model.name} does not have.")
        prepared = PreparedRequest(request, self.chat, options, prompt, dropped, sampling)
        try:
            prepared.grammar = self._build_grammar(request, options, prompt)
        except (TypeError, ValueError, AttributeError):
            raise Refused("The parameters of a tool are not a valid JSON schema.") from None
        if prepared.grammar:
            budget = self._grammar_budgets[request.owner]
            prepared.constraint = Constraint.compile(self._grammar_tokenizer, prepared.grammar, budget)
        return prepared

    def count(self, query: Count) -> int:
        return len(self.chat.encode_prompt(query.prompt, options=TemplateOptions(query.tools)))

    def complete(self, query: Complete) -> Completions:
        return self._words.complete(query)

    def correct(self, query: Correct) -> list[Correction]:
        return self._words.correct(query)

    def read_logits(self, query: Query, inputs: list[ScoringInput], priority: Priority = "chat") -> None:
        """Run the inputs through the query's model, and block until they are done or its caller has left."""
        raise NotImplementedError

    def get_chat_info(self) -> dict[str, Any]:
        """The fields of `ModelInfo` that do not depend on what runs the model."""
        chat = self.chat
        return {
            "context_length": self.context_length,
            "chat_template": chat.has_template,
            "reasoning": chat.has_template and chat.jinja.reasons,
            "tools": chat.has_template and chat.jinja.has_tools and chat.jinja.calls is not None,
            "sampling": chat.sampling_defaults,
        }

    def _build_template_options(self, request: Generate) -> TemplateOptions:
        tools = request.tools if request.tool_choice != "none" else []
        if isinstance(request.prompt, str) or not self.chat.has_template:
            if tools:
                raise Unsupported(f"Tools need a conversation and a chat template, which {request.model.name} lacks.")
            return TemplateOptions()
        if tools and self.chat.jinja.calls is None:
            raise Unsupported(f"{request.model.name} writes tool calls in a syntax that Whetstone cannot read.")
        thinking, effort, variables = request.thinking, request.reasoning_effort, request.chat_template_kwargs
        self.chat.jinja.check_variables(variables)
        if thinking is None and isinstance(variables.get("thinking"), bool):  # DeepSeek's name for the switch
            thinking = variables["thinking"]
        if thinking is None and effort is not None:
            thinking = effort != "none"
        if effort not in (None, "none"):
            variables = variables | {"reasoning_effort": effort}
        return TemplateOptions(tools, thinking, variables)

    def _encode_prompt(self, request: Generate, options: TemplateOptions) -> tuple[list[int], int]:
        """The prompt's ids, and how many messages were dropped to make it fit."""
        context, prompt = self.context_length, request.prompt
        if not request.truncate or isinstance(prompt, str):
            return self.chat.encode_prompt(prompt, request.continue_last, options, context - 1), 0
        with suppress(ContextFull):  # Leave room to answer, if possible.
            reserved_tokens = min(request.sampling.max_tokens, context // 4)
            return self.chat.truncate_prompt(prompt, context - reserved_tokens, request.continue_last, options)
        return self.chat.truncate_prompt(prompt, context - 1, request.continue_last, options)

    def _build_grammar(self, request: Generate, options: TemplateOptions, prompt: list[int]) -> str | None:
        """None for free text. A call that the model may choose is constrained only if a tool is `strict`."""
        chat, schema, choice, tools = self.chat, request.json_schema, request.tool_choice, options.tools
        if isinstance(choice, dict):
            tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
        must_call = bool(tools) and choice != "auto"
        is_plain_chat = not (isinstance(request.prompt, str) or request.continue_last or tools) and schema is None
        answer_format = request.model.answer_format if is_plain_chat else {}
        has_strict_tool = any(tool["function"].get("strict") for tool in tools)
        if schema is None and not (must_call or has_strict_tool or answer_format):
            return None
        if request.continue_last:
            raise Unsupported("An unfinished reply cannot be continued under a response format or a forced call.")
        builder = GrammarBuilder(self._special_tokens)
        reasoning_rule = header = ""
        if chat.has_template and not isinstance(request.prompt, str):
            default = chat.jinja.reasons and chat.jinja.thinks_by_default
            may_think = default if options.thinking is None else options.thinking
            reasoning_rule = builder.build_reasoning(chat.reasoning_syntax, chat.detect_prefill(prompt), may_think)
            header = builder.build_literal("".join(chat.reasoning_syntax.answer_headers[:1]))
        choices = []
        if not must_call:
            if answer_format:
                answer = self._build_default_answer(builder, answer_format)
            else:
                answer = builder.build_text() if schema is None else builder.build_json(schema)
            choices.append(" ".join([header, answer, *(f"<[{token}]>?" for token in chat.before_end_of_turn)]))
        if tools and (calls := chat.jinja.calls):
            parallel = request.parallel_tool_calls and chat.jinja.parallel_calls and not isinstance(choice, dict)
            free_text = not must_call and schema is None
            before = f"({header} {builder.build_message_tail(chat.reasoning_syntax)})?" if free_text and header else ""
            choices.append(
                f"{before} {builder.build_calls(calls, tools, parallel, after_text=free_text and not header)}"
            )
        return builder.to_lark(f"{reasoning_rule} ({' | '.join(choices)})")

    def _build_default_answer(self, builder: GrammarBuilder, answer_format: dict[str, Any]) -> str:
        """Return the grammar expression for a model's own labels or schema, spelled as training spells them."""
        if "labels" in answer_format:
            answer = " | ".join(json.dumps(label, ensure_ascii=False) for label in answer_format["labels"])
        else:
            answer = builder.build_json(answer_format["schema"], compact=answer_format["compact"])
        return f"{builder.build_literal(self._answer_prefix)} ({answer})"

    @cached_property
    def _answer_prefix(self) -> str:
        """The space that the tokenizer or the template puts at the start of an answer, if any."""
        ids = self.chat.encode_response([{"role": "user", "content": "Hello"}], "Hello")
        return " " if self._grammar_tokenizer.decode_bytes(ids[:1]).startswith(b" ") else ""

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return build_grammar_tokenizer(self.chat.tokenizer, self.chat.stop_ids, self.chat.end_of_turn)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        controls = self.chat.control_tokens.items()
        return {spelling: token for spelling, token in controls if self._grammar_tokenizer.is_special_token(token)}
