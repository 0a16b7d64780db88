"""The body of /v1/embeddings, and its answer."""

import base64
import math
import struct
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from inference.encoder.queries import Embeddings
from inference.errors import Unavailable
from inference.protocol import Frozen
from inference.wire.errors import UnsupportedParameter
from inference.wire.replies import parse_token_count

PATH = "/embeddings"


def _normalize_input(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("it takes texts, not token ids. In LangChain, set check_embedding_ctx_length=False")
    return [value] if isinstance(value, str) else value


class EmbeddingsBody(Frozen):
    model: str
    input: Annotated[list[str], BeforeValidator(_normalize_input)] = Field(min_length=1, max_length=2048)
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None


def write(body: EmbeddingsBody, embeddings: Embeddings) -> dict[str, Any]:
    size = len(embeddings.vectors[0])
    if body.dimensions not in (None, size):
        raise UnsupportedParameter("dimensions", f"The embeddings of {body.model} have {size:,} dimensions.")

    def encode_vector(vector: list[float]) -> list[float] | str:
        return (
            base64.b64encode(struct.pack(f"<{size}f", *vector)).decode() if body.encoding_format == "base64" else vector
        )

    data = [
        {"object": "embedding", "index": i, "embedding": encode_vector(vector)}
        for i, vector in enumerate(embeddings.vectors)
    ]
    usage = {"prompt_tokens": embeddings.tokens, "total_tokens": embeddings.tokens}
    return {"object": "list", "model": body.model, "data": data, "usage": usage}


def read(answer: Any, texts: int) -> Embeddings:
    """Another server's answer, with each vector scaled to length 1."""
    try:
        raw_vectors = [entry["embedding"] for entry in sorted(answer["data"], key=lambda entry: entry["index"])]
        lengths = [math.hypot(*vector) for vector in raw_vectors]
        vectors = [[value / length for value in vector] for vector, length in zip(raw_vectors, lengths, strict=True)]
        if len(vectors) == texts and len(set(map(len, vectors))) == 1:
            return Embeddings(vectors, parse_token_count((answer.get("usage") or {}).get("prompt_tokens")))
    except (TypeError, LookupError, AttributeError, ZeroDivisionError):
        pass
    raise Unavailable("The server's embeddings are not in OpenAI's format.")
