"""How a plain-text document starts for a causal language model. Scoring, the lab and pretraining all use this."""

from typing import Any

from jinja2 import TemplateError

# The tokens that pretraining corpora put between documents.
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_TWO_TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]


def find_document_start_id(tokenizer: Any) -> int:
    """The id of the token from which a document's first token is predicted.

    That is the BOS token, except in chat models that have none or have renamed a turn marker to BOS: after
    `<|im_start|>`, SmolLM2-Instruct expects a role and not a text. Those saw documents begin after a separator.
    """
    bos = tokenizer.bos_token_id
    if bos is not None and (tokenizer.encode("a")[:1] == [bos] or not _is_bos_turn_marker(tokenizer)):
        return bos
    special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items()}
    return next((special[name] for name in SEPARATORS if name in special), get_lm_eval_start_id(tokenizer))


def get_lm_eval_start_id(tokenizer: Any) -> int:
    """What lm-eval uses instead, which benchmarks need for their scores to equal published ones."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def _is_bos_turn_marker(tokenizer: Any) -> bool:
    """Whether the chat template writes the BOS token anywhere but at the very start."""
    if not tokenizer.chat_template:
        return False
    try:
        return tokenizer.bos_token in tokenizer.apply_chat_template(_TWO_TURNS, tokenize=False)[1:]
    except (TemplateError, ValueError):
        return False
