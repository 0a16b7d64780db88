"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from inference.messages import Message, Tool
from inference.protocol import (
    MODEL_DEFAULTS,
    Frozen,
    Generate,
    ModelSpec,
    Priority,
    ReasoningEffort,
    Sampling,
    ToolChoice,
)
from inference.wire.chat import BoundedJson, WireFormat, WireMessage, WireTools, write_messages
from inference.wire.errors import BadParameter, UnsupportedParameter, from_validation

CHAT_PATH = "/chat/completions"
TEXT_PATH = "/completions"
MAX_SAMPLES = 64

# Parameters that cannot change an answer.
_IGNORED = {
    *("service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
}
# The values with which a parameter asks for nothing. They are accepted even where the parameter is not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("auto",),
    "parallel_tool_calls": (True,),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
}
_OFF = (("top_k", 0), ("min_p", 0), ("repetition_penalty", 1))


def _to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class StreamOptions(Frozen):
    model_config = ConfigDict(extra="ignore")
    include_usage: bool = False


class EngineOptions(Frozen):
    """What only our engine is told. The public API refuses it."""

    model: ModelSpec
    truncate: bool = False
    priority: Priority = "chat"
    owner: str = ""
    fallback_temperature: float = Field(default=1.0, ge=0, le=5)


class CompletionBody(Frozen):
    model_config = ConfigDict(allow_inf_nan=False)
    model: str
    temperature: float | None = Field(None, ge=0, le=5)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=5)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    max_tokens: int = Field(16, ge=1, lt=2**31)
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], BeforeValidator(_to_list)] = Field([], max_length=64)
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    store: bool = False  # Only the public API keeps answers, and only those to conversations.
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    user: str | int = ""  # the caller's end user, who stays with one arm of a rollout
    whetstone: EngineOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, parameters: Any) -> Any:
        if not isinstance(parameters, dict):
            return parameters
        return {
            name: value
            for name, value in parameters.items()
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ())
        }

    def build_requests(self, model: ModelSpec, owner: str = "") -> list[Generate]:
        """One request for each prompt in the body."""
        raise NotImplementedError

    def _build_request(self, model: ModelSpec, prompt: list[Message] | str, max_tokens: int, **more: Any) -> Generate:
        options = self.whetstone or EngineOptions(model=model)
        values = self.model_dump(
            include={*MODEL_DEFAULTS, "frequency_penalty", "presence_penalty", "logit_bias", "seed"}
        )
        if self.top_p == 0:
            values |= {"temperature": 0, "top_p": 1}
        if self.top_k == -1:
            values["top_k"] = 0
        stop = tuple(filter(None, self.stop))
        sampling = Sampling(
            **values, max_tokens=max_tokens, stop=stop, fallback_temperature=options.fallback_temperature
        )
        more |= {"truncate": options.truncate, "priority": options.priority, "owner": more["owner"] or options.owner}
        return Generate(model=model, prompt=prompt, sampling=sampling, n=self.n, **more)


class ChatBody(CompletionBody):
    messages: list[WireMessage] = Field(min_length=1, max_length=10_000)
    max_tokens: int = Field(4096, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: WireTools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: WireFormat | None = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: BoundedJson = Field({}, max_length=64)  # these three are vLLM's names
    continue_final_message: bool = False
    add_generation_prompt: Literal[False] | None = None

    def build_requests(self, model: ModelSpec, owner: str = "") -> list[Generate]:
        self._check()
        variables = dict(self.chat_template_kwargs)
        thinking = variables.pop("enable_thinking", None)
        if not isinstance(thinking, bool | None):
            raise BadParameter("chat_template_kwargs", "'enable_thinking' must be true or false.")
        request = self._build_request(
            model,
            cast(list[Message], self.messages),
            self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            continue_last=self.continue_final_message,
            tools=cast(list[Tool], self.tools),
            tool_choice=self.tool_choice if self.tools else "auto",
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            thinking=thinking,
            reasoning_effort=self.reasoning_effort,
            chat_template_kwargs=variables,
            owner=owner,
        )
        return [request]

    def _check(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise UnsupportedParameter("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise UnsupportedParameter("add_generation_prompt", "It can be false only with 'continue_final_message'.")
        names = [tool["function"]["name"] for tool in self.tools]
        if len(set(names)) < len(names):
            raise BadParameter("tools", "Two of the tools have the same name.")
        if self.tool_choice == "required" and not names:
            raise BadParameter("tool_choice", "'tool_choice' requires a call, but 'tools' is empty.")
        if isinstance(self.tool_choice, dict) and (name := self.tool_choice["function"]["name"]) not in names:
            raise BadParameter("tool_choice", f"'tool_choice' names {name[:128]!r}, which is not among 'tools'.")


class TextBody(CompletionBody):
    prompt: Annotated[list[str], BeforeValidator(_to_list)] = Field(min_length=1, max_length=MAX_SAMPLES)
    logprobs: int | None = Field(None, ge=0, le=20)
    tool_choice: Literal["none"] = "none"
    parallel_tool_calls: bool = True

    def build_requests(self, model: ModelSpec, owner: str = "") -> list[Generate]:
        if len(self.prompt) * self.n > MAX_SAMPLES:
            raise UnsupportedParameter("n", f"'n' times the number of prompts can be at most {MAX_SAMPLES}.")
        return [
            self._build_request(model, prompt, self.max_tokens, logprobs=self.logprobs, owner=owner)
            for prompt in self.prompt
        ]


Shape = TypeVar("Shape", bound=Frozen)


def read(shape: type[Shape], raw: bytes) -> Shape:
    try:
        return shape.model_validate_json(raw)
    except ValidationError as error:
        raise from_validation(error) from None


def write(request: Generate) -> tuple[str, dict[str, Any]]:
    """The path and body that stream `request`. What is unset is left out, so that the server's defaults apply."""
    model, sampling = request.model, request.sampling
    body: dict[str, Any] = {
        "model": model.remote_name or model.name,
        "max_tokens": sampling.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sampling.model_dump(include=set(MODEL_DEFAULTS), exclude_unset=True),
        **sampling.model_dump(
            mode="json",
            include={"seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias"},
            exclude_defaults=True,
        ),
        **request.model_dump(include={"n"}, exclude_defaults=True),
    }
    if model.kind == "endpoint":  # A strict server refuses names that OpenAI lacks, even where they ask for nothing.
        body = {name: value for name, value in body.items() if (name, value) not in _OFF}
    else:
        options = request.model_dump(include={"model", "truncate", "priority", "owner"})
        body["whetstone"] = options | {"fallback_temperature": sampling.fallback_temperature}
    if isinstance(request.prompt, str):
        if request.logprobs is not None:
            body["logprobs"] = request.logprobs
        return TEXT_PATH, body | {"prompt": request.prompt}
    return CHAT_PATH, body | _build_chat_options(request) | {"messages": write_messages(request.prompt)}


def _build_chat_options(request: Generate) -> dict[str, Any]:
    names = {"response_format", "reasoning_effort", "chat_template_kwargs"}
    if request.tools:
        names |= {"tools", "tool_choice", "parallel_tool_calls"}
    options = request.model_dump(include=names, exclude_defaults=True)
    if request.thinking is not None:
        options["chat_template_kwargs"] = request.chat_template_kwargs | {"enable_thinking": request.thinking}
    if request.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.continue_last:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    return options
