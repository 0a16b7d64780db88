"""Whether an answer gives away which model wrote it. Merely mentioning a maker or an ordinary word does not."""

import re
from collections.abc import Iterable

from webapp.catalog.models import Kind, LanguageModel

VENDORS = (
    *("openai", "anthropic", "google", "deepmind", "meta", "microsoft", "mistral", "alibaba", "deepseek", "cohere"),
    *("hugging ?face", "nvidia", "ibm", "xai", "ai2", "allen institute"),
)
FAMILIES = ("chatgpt", "gpt", "claude", "gemini", "gemma", "llama", "mistral", "qwen", "deepseek", "phi", "grok")
MIN_NAME_LENGTH = 4  # a name such as "a" or "v2" turns up in any text

_I_AM = r"\b(?:i am|i['’]m)"
_AI = r"(?:an?|the|your) (?:[\w-]+,? ){0,4}(?:ai|model|assistant|chatbot|llm)"
# "I'm a helpful assistant", "I am Bo, an AI that was", or at the start of a sentence, "As a language model".
_SELF = rf"(?:{_I_AM}(?: [\w.-]+,)?|(?:^|[.!?] )as) {_AI},?(?: (?:that|which) (?:was|is))?"
_MADE = r"(?:made|created|developed|(?:pre-?)?trained|built|designed|(?:fine-)?tuned)"
_I_WAS = rf"{_I_AM}|\bi(?: was| have been|['’]ve been)"
_BY_MAKER = re.compile(
    rf"(?:{_SELF} (?:from|by)|(?:{_SELF}|{_I_WAS}) (?:{_MADE} and )?{_MADE} (?:by|at))"
    rf" (?:the )?(?:(?:team|researchers|engineers|people) (?:at|from) )?(?:{'|'.join(VENDORS)})\b",
    re.IGNORECASE | re.MULTILINE,
)
_NAMING = rf"\bmy name is|\bcall me|(?:{_SELF}|{_I_AM}) (?:called|named|known as|based on|powered by)"
_PRESENTING = rf"{_I_AM}|\b(?:you are|you['’]re) (?:talking|speaking|chatting) (?:to|with)"


def is_self_identifying(text: str, models: Iterable[LanguageModel]) -> bool:
    """True for a self-introduction by name, family or maker, and anywhere for a name that is no ordinary phrase."""
    names = {name for model in models for relative in model.get_lineage() for name in _list_model_names(relative)}
    spelled = [parts for name in names if len("".join(parts := re.findall(r"[a-z]+|\d+", name))) >= MIN_NAME_LENGTH]
    stems = {parts[0] for parts in spelled if len(parts[0]) >= MIN_NAME_LENGTH}
    # A model may claim another's family. Followed by a surname, as in "Claude Dubois", it is a person's name.
    families = [
        family if any(family in name for name in names) else rf"{family}(?! (?-i:[A-Z][a-z]))" for family in FAMILIES
    ]
    name_pattern = "|".join([*(r"[\W_]?".join(parts) for parts in spelled), *stems, *families])
    patterns = [
        rf"(?:{_NAMING}) (?:{name_pattern})(?![a-z])",
        # "I'm Happy" and "I am happy." may introduce a model of that name, but "I'm happy to help" does not.
        rf"(?:{_PRESENTING}) (?:(?=(?-i:[A-Z]))(?:{name_pattern})(?![a-z])|(?:{name_pattern})(?:[^\w ]|\d|$))",
        *(
            rf"\b{_build_versioned_pattern(parts)}\b"
            for parts in spelled
            if len(parts) > 1 and any(map(str.isdigit, parts))
        ),
    ]
    plain = re.sub(r"[*`\"“”]", "", text)
    return bool(_BY_MAKER.search(plain)) or any(
        re.search(pattern, plain, re.IGNORECASE | re.MULTILINE) for pattern in patterns
    )


def _build_versioned_pattern(parts: list[str]) -> str:
    """With a space, a word and a number are ordinary prose, as in "step 2". A longer name such as "elm 3b" is not."""
    return (r"[\W_]?" if len(parts) > 2 else r"[-_.:]?").join(parts)


def _list_model_names(model: LanguageModel) -> list[str]:
    from_hub = model.kind == Kind.CAUSAL and not model.location.startswith("/")
    names = (model.name, model.remote_name, model.location if from_hub else "")
    return [name.rsplit("/", 1)[-1].lower() for name in names]
