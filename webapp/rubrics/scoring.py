"""Scorers and judges for catalog models, with the judgment cache. They block, and use the database."""

from evaluation.judge import Judge
from evaluation.model import EvaluatedModel
from evaluation.rubrics.scoring import RubricScorer
from webapp.catalog.models import LanguageModel
from webapp.rubrics.cache import DatabaseCache
from webapp.rubrics.filters import compile_filter
from webapp.rubrics.lookup import ResolvedRubric, resolve_judge, resolve_rubric
from webapp.runtime import engine


def build_judge(model: LanguageModel, *, owner: str = "", guidelines: str = "") -> Judge:
    return Judge(EvaluatedModel(engine.get_client(), model.to_spec(), owner=owner), guidelines, DatabaseCache(model))


def build_scorer(
    reference: str | ResolvedRubric, judge: LanguageModel | str | None = None, *, owner: str = ""
) -> RubricScorer:
    """Return the scorer of a rubric. Without `judge`, its questions go to the rubric's default judge."""
    resolved = resolve_rubric(reference) if isinstance(reference, str) else reference
    model = judge if isinstance(judge, LanguageModel) else resolve_judge(resolved, judge or "")
    return RubricScorer(resolved.rubric, build_judge(model, owner=owner) if model else None, compile_filter)
