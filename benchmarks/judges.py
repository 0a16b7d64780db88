"""A local judge for the benchmarks, and a cache that keeps its judgments between runs."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from evaluation.judge import Judge
from evaluation.model import EvaluatedModel
from inference.client import Client
from inference.protocol import ModelSource, ModelSpec
from inference.server import create_app
from tests.support.servers import serve_app


class FileCache:
    """A judge's cache in one JSON file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = json.loads(path.read_text()) if path.exists() else {}

    def get_many(self, keys: Sequence[str]) -> dict[str, list[float]]:
        return {key: self._entries[key] for key in keys if key in self._entries}

    def set_many(self, judgments: Mapping[str, list[float]]) -> None:
        self._entries.update(judgments)
        self._path.write_text(json.dumps(self._entries))


def start_judge(stack: ExitStack, location: str) -> Judge:
    """Return an int8 judge without a cache, on an engine that runs until `stack` closes."""
    url = stack.enter_context(serve_app(create_app("secret", 2**33)))
    spec = ModelSpec(name="judge", kind="causal", source=ModelSource(location=location), quantize="int8")
    return Judge(EvaluatedModel(Client([url], "secret"), spec))
