"""A tokenizer and its chat template, as GGUF holds them."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any

import gguf
from gguf import TokenType

from inference.errors import Unsupported
from inference.llm.chat_format import ChatFormat

# llama.cpp does not read how a tokenizer splits text before BPE. It has a fixed list of ways, which it knows by name.
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_LLAMA3.replace("{1,3}", ""),): "qwen2",
    (_TEKKEN,): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = "一 一"  # GGUF cannot hold an empty list, and no byte is spelt with this character.


def add(writer: gguf.GGUFWriter, chat: ChatFormat, size: int) -> None:
    """`size` is the number of rows of the model's embedding, which may exceed the tokenizer's tokens."""
    tokenizer = chat.tokenizer
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    if (model := tokenizer_json["model"])["type"] != "BPE":
        raise Unsupported(f"GGUF is written only for BPE tokenizers, and this model's is {model['type']}.")
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    types = dict.fromkeys(tokens, TokenType.NORMAL)
    for index, added in tokenizer.added_tokens_decoder.items():
        types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if model["byte_fallback"]:
        types |= {index: TokenType.BYTE for index, token in tokens.items() if _BYTE.fullmatch(token)}
        # SentencePiece joins the pair whose result has the highest score, which is BPE if scores fall with rank.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        _restore_spaces(tokens, types, ranks)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(tokens.get(i, ""), len(model["merges"]))) for i in range(size)])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_detect_pre_tokenizer(tokenizer_json))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_NEVER_MERGED])
    writer.add_token_list([tokens.get(i, f"[PAD{i}]") for i in range(size)])
    writer.add_token_types([types.get(i, TokenType.UNUSED) for i in range(size)])

    writer.add_add_bos_token(should_add_bos(chat))
    other_stop = min(chat.stop_ids - {chat.end_of_turn}, default=None)
    for add_id, token_id in (
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_eos_token_id, chat.end_of_turn),
        (writer.add_eot_token_id, other_stop),
    ):
        if token_id is not None:
            add_id(token_id)
    if chat.has_template:
        writer.add_chat_template(chat.template)


def _restore_spaces(tokens: dict[int, str], types: dict[int, TokenType], merged_tokens: Container[str]) -> None:
    """llama.cpp turns "▁" into a space only in a normal token. Gemma 3 lists its runs of spaces as added tokens."""
    for index, token in tokens.items():
        if types[index] == TokenType.USER_DEFINED and "▁" in token:
            if token in merged_tokens:
                types[index] = TokenType.NORMAL
            else:
                tokens[index] = token.replace("▁", " ")


def should_add_bos(chat: ChatFormat) -> bool:
    return bool(chat.encode_text("", opening=True))


def _detect_pre_tokenizer(tokenizer_json: dict[str, Any]) -> str:
    name = PRE_TOKENIZERS.get(tuple(_iter_split_rules(tokenizer_json["pre_tokenizer"] or {"type": "none"})))
    if name is None:
        raise Unsupported(
            "This model's tokenizer splits text in a way that we cannot write as GGUF. "
            "Export the merged weights, and convert those with llama.cpp."
        )
    # "dbrx" splits as Llama 3 does, but does not look a whole word up before merging.
    return "dbrx" if name == "llama-bpe" and not tokenizer_json["model"]["ignore_merges"] else name


def _iter_split_rules(step: dict[str, Any]) -> Iterator[str]:
    """The regular expression, or else the type, of each step that splits text."""
    if step["type"] == "Sequence":
        for part in step["pretokenizers"]:
            yield from _iter_split_rules(part)
    elif step.get("use_regex", True):
        yield step.get("pattern", {}).get("Regex", step["type"])
