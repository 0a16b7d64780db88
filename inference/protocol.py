"""What can be asked of a model, and what comes back. Log-probabilities are natural logarithms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from inference.messages import Message, Tool, ToolCall, make_assistant_message

ModelKind = Literal["causal", "gguf", "ngram", "encoder", "classifier", "reward", "endpoint"]
Quantization = Literal["int8", "int4", "nf4", "none"]
Priority = Literal["chat", "background"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FinishReason = Literal["stop", "length", "tool_calls"]
Reply = TypeVar("Reply")
# The sampling values that a model's generation_config.json can supply.
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")


class ModelSource(Frozen):
    """Where a model's files are. `inference.sources.fetch` turns it into a local path."""

    location: str  # a hub name, an absolute path, or the storage key of `files`
    revision: str = ""  # the pinned commit of a hub repository
    files: dict[str, str] = Field(default_factory=dict, repr=False)  # name -> URL; the URLs change between calls
    fingerprint: str = ""  # of the weights that an adapter was tuned on; others are refused

    @property
    def identity(self) -> str:
        return f"{self.location}@{self.revision}"


class ModelSpec(Frozen):
    """All that the engine needs to know of a model, since it has no database."""

    name: str
    kind: ModelKind
    source: ModelSource  # for an endpoint, `location` is its base URL
    adapter: ModelSource | None = None  # one PEFT directory that holds every change to `source`
    quantize: Quantization = "none"
    dtype: Literal["float32", "bfloat16"] | None = None  # None: what the device is fastest at
    remote_name: str = ""  # what an endpoint calls the model
    api_key: str = Field(default="", repr=False)
    system_prompt: str = ""  # `Client.stream` puts it before a conversation that has none
    temperature: float | None = None  # for requests that give none, in place of what the model's files say
    # For a conversation without tools or a response format: {"labels": [...]} or {"schema": {...}, "compact": bool}
    answer_format: dict[str, Any] = Field(default_factory=dict)
    # A deployment's settings, which `Client.stream` applies and the engine never sees:
    request_defaults: dict[str, Any] = Field(default_factory=dict)  # fields of `Sampling`; `max_tokens` is a limit
    fallback: "Fallback | None" = None

    def merge_sampling_defaults(self, file_defaults: Mapping[str, float]) -> dict[str, float]:
        """Return `file_defaults` with this model's own temperature, if it has one."""
        defaults = dict(file_defaults)
        if self.answer_format:  # The penalty would count against labels and values that occur in the prompt.
            defaults.pop("repetition_penalty", None)
        return defaults if self.temperature is None else defaults | {"temperature": self.temperature}

    @property
    def base(self) -> tuple[str, ...]:
        """Specs with the same base share one loaded backend, whatever their adapters."""
        return (self.kind, self.source.identity, self.quantize, self.dtype or "")


class Fallback(Frozen):
    """The model that answers in place of one that fails. See `inference.fallback`."""

    model: ModelSpec
    timeout_seconds: float  # without a token
    min_confidence: float | None = None  # a less probable answer falls back too; above 1, every request does


class Sampling(Frozen):
    """A value of MODEL_DEFAULTS that is left out, or given as None, is the model's own: see `apply_defaults`."""

    temperature: float = Field(default=0.7, ge=0, le=5)  # 0 is greedy
    top_k: int = Field(default=0, ge=0)  # 0 is off
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)  # as a share of the likeliest token's probability
    repetition_penalty: float = Field(default=1.0, gt=0, le=5)  # on the tokens of the prompt and the reply
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)  # these two are on the reply's tokens only
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[int, float] = Field(default_factory=dict)  # token id -> what is added to its logit
    seed: int | None = None  # sample i of a request depends on the seed and i alone
    max_tokens: int = Field(default=512, ge=1)  # a reply also ends, with "length", where the context does
    stop: tuple[str, ...] = ()  # looked for in the answer, not in the reasoning
    fallback_temperature: float = Field(default=0.7, ge=0, le=5)  # when neither request nor model gives one

    @model_validator(mode="before")
    @classmethod
    def _drop_none_values(cls, values: Any) -> Any:
        return (
            {name: value for name, value in values.items() if value is not None} if isinstance(values, dict) else values
        )

    def apply_defaults(self, model_defaults: Mapping[str, float] | None = None) -> "Sampling":
        """Return a copy in which `model_defaults` fill the values that were left unset."""
        defaults = {"temperature": self.fallback_temperature, **(model_defaults or {})}
        return Sampling.model_validate(defaults | self.model_dump(exclude_unset=True))


class FunctionName(TypedDict):
    name: str


class NamedToolChoice(TypedDict):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedToolChoice


class Generate(Frozen):
    """Continue a conversation or a plain text, `n` times."""

    model: ModelSpec
    prompt: list[Message] | str
    sampling: Sampling = Field(default_factory=Sampling)
    n: int = Field(default=1, ge=1, le=64)
    logprobs: int | None = Field(default=None, ge=0, le=20)  # report each token, with this many alternatives
    continue_last: bool = False  # the last message is an unfinished reply to go on with
    truncate: bool = False  # drop the oldest turns, never the system prompt, instead of raising ContextFull
    priority: Priority = "chat"
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # As OpenAI writes it: {"type": "json_object"} or {"type": "json_schema", "json_schema": {"name", "schema"}}.
    response_format: dict[str, Any] | None = None
    thinking: bool | None = None  # None: as the model's template has it
    reasoning_effort: ReasoningEffort | None = None  # for the templates that read it; "none" switches thinking off
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)  # further variables of the chat template
    owner: str = ""  # who asks. Owners share the engine fairly, and never share cached prompts

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """What the answer must be valid against."""
        if self.response_format is None:
            return None
        return self.response_format.get("json_schema", {}).get("schema", {"type": "object"})


@dataclass(slots=True)
class Token:
    text: str
    logprob: float  # under the model itself, before temperature and truncation
    top: list[tuple[str, float]] = field(default_factory=list)  # the likeliest tokens here, best first
    order: int | None = None  # for an n-gram model, the length of the n-gram that supplied it


@dataclass(slots=True)
class Delta:
    """More text of sample `index`: whole characters, and never part of a stop string."""

    index: int
    text: str
    tokens: list[Token] = field(default_factory=list)  # with `logprobs`; their texts join to `text`
    reasoning: str = ""  # more of the reasoning, which is no part of `text`


@dataclass(slots=True)
class Finish:
    """The last event of sample `index`."""

    index: int
    reason: FinishReason
    prompt_tokens: int = 0
    completion_tokens: int = 0
    dropped_messages: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """The model ended its turn, and no token limit cut it off."""
        return self.reason != "length"


Event = Delta | Finish


@dataclass(slots=True)
class Completion:
    """The events of one sample, joined."""

    text: str
    tokens: list[Token]
    finish: Finish
    reasoning: str = ""

    @property
    def message(self) -> Message:
        return make_assistant_message(self.text, self.reasoning, self.finish.tool_calls)


class Query(Frozen, Generic[Reply]):
    """A question with one answer. The engine hands it to the backend's method called `name`."""

    name: ClassVar[str]
    model: ModelSpec
    owner: str = ""  # as in `Generate`


class ModelInfo(Frozen):
    context_length: int = 0  # 0: unknown or unlimited
    chat_template: bool = False  # without one, a conversation is continued as plain text
    logprobs: bool = True
    parameters: int = 0
    memory_bytes: int = 0
    device: str = ""
    remote_name: str = ""  # what an endpoint calls the model
    serving_path: str = ""  # what runs the model, in words for an admin, such as "fused CPU kernels" or "vLLM"
    reasoning: bool = False  # its chat template has a place for a thought
    tools: bool = False  # its chat template shows tool definitions and calls
    sampling: dict[str, float] = Field(default_factory=dict)  # those of MODEL_DEFAULTS that the model gives


class Describe(Query[ModelInfo]):
    """Load the model, and so prove that it can answer."""

    name = "describe"


class Count(Query[int]):
    """How many tokens of the context a prompt takes."""

    name = "count"
    prompt: list[Message] | str
    tools: list[Tool] = Field(default_factory=list)


class Continuation(Frozen):
    context: list[Message] | str = ""  # empty: the start of a text
    text: str
    # Of a reply to a conversation:
    reasoning: str = ""  # context for `text`, and not itself scored
    tool_calls: list[ToolCall] = Field(default_factory=list)  # scored, after `text`
    tools: list[Tool] = Field(default_factory=list)


class Scored(Frozen):
    logprob: float
    greedy: bool  # every token was the likeliest one
    length: int  # in tokens
    unknown: int = 0  # tokens outside the vocabulary
    tokens: list[Token] = Field(default_factory=list)  # with `logprobs`


class Score(Query[list[Scored]]):
    """The likelihood of each text after its context. Texts longer than the model's context are scored in windows."""

    name = "score"
    items: list[Continuation]
    logprobs: int | None = Field(default=None, ge=0, le=20)
    priority: Priority = "background"
    lm_eval: bool = False  # a text with no context follows lm-eval's start token, not the model's document separator


class RewardRequest(Query[list[float]]):
    """A reward model's score of each text as the reply to its context."""

    name = "rate"
    items: list[Continuation]
