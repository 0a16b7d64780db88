"""What a name stands for in one request: a model, or a revision of a deployment."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from inference.errors import Unavailable
from inference.messages import prepend_system_prompt
from inference.passages import Passage
from webapp.catalog.models import LanguageModel, Revision
from webapp.documents.retrieval import add_passages

if TYPE_CHECKING:
    from inference.protocol import Generate, ModelSpec


@dataclass
class Target:
    name: str  # as callers say it
    model: LanguageModel  # which answers first
    revision: Revision | None = None
    fallback: LanguageModel | None = None
    rollout: int = 0  # the number of the deployment's candidate, while that has traffic
    shadow: "Target | None" = None  # the candidate, if it gets a copy of this target's requests

    @classmethod
    def from_model(cls, model: LanguageModel) -> "Target":
        return cls(model.name, model)

    @classmethod
    def from_revision(cls, revision: Revision) -> "Target":
        if revision.model is None or revision.problem:
            raise Unavailable(f"{revision.deployment} cannot answer: {revision.problem}.")
        return cls(revision.deployment.name, revision.model, revision, revision.fallback)

    @property
    def reference(self) -> str:
        """The name that resolves to exactly this target, such as "support@3"."""
        return f"{self.name}@{self.revision.number}" if self.revision else self.name

    @cached_property
    def spec(self) -> "ModelSpec":
        """The model, with the revision's system prompt, sampling defaults and fallback."""
        from inference.protocol import Fallback

        spec = self._build_spec(self.model)
        if not (self.revision and self.fallback):
            return spec
        fallback = Fallback(
            model=self._build_spec(self.fallback),
            timeout_seconds=self.revision.timeout_seconds,
            min_confidence=self.revision.min_confidence,
        )
        return spec.model_copy(update={"fallback": fallback})

    @property
    def needs_retrieval(self) -> bool:
        """Whether `prepare` blocks."""
        return self.revision is not None and self.revision.collection_id is not None

    def prepare(self, request: "Generate") -> "tuple[Generate, list[Passage]]":
        """Return `request` with the prompt as the revision's model will read it, and the passages that were added."""
        if self.revision is None or isinstance(request.prompt, str):
            return request, []
        prompt = prepend_system_prompt(request.prompt, self._get_system_prompt(self.model))
        request = request.model_copy(update={"prompt": prompt})
        if self.revision.collection is None:
            return request, []
        return add_passages(request, self.revision.collection, context_length=self.model.info.get("context_length", 0))

    def _build_spec(self, model: LanguageModel) -> "ModelSpec":
        spec = model.to_spec()
        if self.revision is None:
            return spec
        system_prompt = self._get_system_prompt(model) or spec.system_prompt
        return spec.model_copy(update={"system_prompt": system_prompt, "request_defaults": self.revision.sampling})

    def _get_system_prompt(self, model: LanguageModel) -> str:
        return self.revision.system_prompt if self.revision and model.takes_system_prompt else ""
