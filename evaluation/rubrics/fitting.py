"""Fitting a rubric to people: draft criteria, then keep and weigh them by cross-validated Bradley-Terry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evaluation.judge import Judge
from evaluation.rubrics import bradley_terry, phrases
from evaluation.rubrics.agreement import (
    Agreement,
    Progress,
    ScoredRankings,
    ignore_progress,
    score_rankings,
    select_rankings,
    summarize_agreement,
)
from evaluation.rubrics.bradley_terry import Comparisons, Prior
from evaluation.rubrics.feedback import GENERAL_QUESTIONS, draft_from_feedback
from evaluation.rubrics.guidelines import draft_from_guidelines
from evaluation.rubrics.schema import MAX_CRITERIA, Criterion, Rubric
from evaluation.rubrics.scoring import FilterCompiler, RubricScorer
from evaluation.rubrics.style import STYLE_FEATURES
from inference.errors import Refused
from training.records import Record

MIN_PROMPTS = 5  # with a ranking, for one in each fold

# What people usually prefer, in logits for a typical difference. The rankings can reverse any of it.
DETAIL_MEANS = {"length": 0.5, "new_words": 0.15, "prompt_coverage": 0.05}  # These move together.
DETAIL_FACTOR = 1.5
STYLE_MEANS = DETAIL_MEANS | {"repetition": -0.05, "prompt_echo": -0.03, "final_punctuation": 0.05}
GENERAL_MEANS = dict(zip(GENERAL_QUESTIONS.values(), (0.35, 0.05, 0.03), strict=True))  # These move together too.
GENERAL_FACTOR = 0.7
RULE_MEAN = 0.5  # a guideline, or a criterion that a user wrote
OWN_FACTOR = 0.5
FEEDBACK_MEAN = 0.05  # a criterion that was drafted from one comment or pair
CHECK_RESOLUTION, PROBABILITY_RESOLUTION = 0.25, 0.03
MIN_EFFECT = 0.03  # A fitted criterion with less is dropped,
MIN_REQUIRED_EFFECT = 0.3  # and a drafted one with less cannot fail a case.
MIN_RULE_WEIGHT = 0.05  # A rule is kept whatever the rankings say.


@dataclass(frozen=True)
class FitResult:
    rubric: Rubric
    agreement: Agreement | None  # cross-validated; None without rankings
    notes: list[str]

    @property
    def has_signal(self) -> bool:
        """Whether the rubric orders unseen pairs better than chance."""
        return self.agreement is not None and self.agreement.interval[0] > 0.5


def fit_rubric(
    records: Sequence[Record],
    *,
    guidelines: str = "",
    judge: Judge | None = None,
    base: Rubric | None = None,
    compile_filter: FilterCompiler | None = None,
    progress: Progress = ignore_progress,
) -> FitResult:
    """Return a rubric for `guidelines` and for the rankings, comments and rewrites in `records`.

    The criteria of `base` that no earlier fit chose are kept, and weighed again.
    """
    rankings = select_rankings(records)
    prompt_count = len({record.prompt for record in rankings})
    previous = base.criteria if base else ()
    rules = [criterion for criterion in previous if not criterion.fitted]
    progress(0.0, "Drafting criteria")
    drafted_rules, notes = draft_from_guidelines(guidelines, judge, rules)
    rules += drafted_rules
    if prompt_count < MIN_PROMPTS:
        shortage = f"Weights are fitted to rankings of at least {MIN_PROMPTS} prompts, and there are {prompt_count}."
        drafts = draft_from_feedback(records, judge, with_pairs=False) if judge else []
        # No ranking confirms what the judge made of a comment, so it adds to the reward and fails no case.
        rules += [criterion.model_copy(update={"required": False}) for criterion in drafts]
        if not rules:
            raise Refused(" ".join([shortage, *notes[:1], "Give more rankings, or guidelines and a judge."]))
        return FitResult(Rubric(criteria=_merge(rules, [])), None, [*notes, shortage] if records else notes)

    candidates = [Criterion(name=name.replace("_", "-"), style=name, fitted=True) for name in STYLE_FEATURES]
    if judge:
        candidates += [criterion for criterion in previous if criterion.fitted and criterion.question]
        candidates += [Criterion(name=name, question=text, fitted=True) for name, text in GENERAL_QUESTIONS.items()]
        candidates += draft_from_feedback(records, judge, with_pairs=True)
    criteria = _merge(rules, candidates)
    scorer = RubricScorer(Rubric.model_construct(criteria=criteria), judge, compile_filter)
    return _weigh_criteria(criteria, score_rankings(scorer, rankings, progress), notes)


def _merge(rules: list[Criterion], candidates: list[Criterion]) -> tuple[Criterion, ...]:
    """Return `rules` and the `candidates` that repeat no earlier check, each under a name of its own."""
    if len(rules) > MAX_CRITERIA:
        raise Refused(f"A rubric has at most {MAX_CRITERIA} criteria, and these rules make {len(rules)}.")
    merged: dict[str, Criterion] = {}
    checks = set()
    for criterion in [*rules, *candidates]:
        check = (str(getattr(criterion, criterion.kind)).casefold(), criterion.when, criterion.unless, criterion.where)
        if criterion.fitted and check in checks:
            continue
        checks.add(check)
        name = _make_unique_name(criterion.name, list(merged))
        merged[name] = criterion.model_copy(update={"name": name})
    return tuple(merged.values())


def _make_unique_name(name: str, used_names: list[str]) -> str:
    names = [name, *(f"{name[:55]}-{number}" for number in range(2, len(used_names) + 2))]
    return next(candidate for candidate in names if candidate not in used_names)


def _is_general(criterion: Criterion) -> bool:
    return criterion.fitted and criterion.question in GENERAL_QUESTIONS.values()


def _get_prior_mean(criterion: Criterion) -> float:
    if not criterion.fitted:
        return RULE_MEAN if criterion.weight >= 0 else -RULE_MEAN
    if criterion.style:
        return STYLE_MEANS.get(criterion.style, 0.0)
    return GENERAL_MEANS.get(criterion.question or "", FEEDBACK_MEAN)


def _get_resolution(criterion: Criterion) -> float:
    if criterion.style:
        return STYLE_FEATURES[criterion.style].resolution
    return PROBABILITY_RESOLUTION if _is_general(criterion) else CHECK_RESOLUTION


def _build_prior(criteria: Sequence[Criterion], phrase_count: int = 0) -> Prior:
    """Each phrase adds a feature after the criteria. A rule or a phrase has a factor of its own, which frees it."""
    padding = [0.0] * phrase_count
    detail = [DETAIL_FACTOR * DETAIL_MEANS.get(criterion.style or "", 0.0) for criterion in criteria]
    general = [GENERAL_FACTOR * GENERAL_MEANS.get(criterion.question or "", 0.0) for criterion in criteria]
    is_free = [not criterion.fitted for criterion in criteria] + [True] * phrase_count
    own_factors = OWN_FACTOR * np.eye(len(is_free))[is_free]
    return Prior(
        means=np.array([*map(_get_prior_mean, criteria), *padding]),
        resolutions=np.array([*map(_get_resolution, criteria), *[CHECK_RESOLUTION] * phrase_count]),
        is_nonnegative=np.array([criterion.style is None for criterion in criteria] + [False] * phrase_count),
        factors=np.array([detail + padding, general + padding, *own_factors]),
    )


def _build_comparisons(criteria: Sequence[Criterion], scored: ScoredRankings) -> Comparisons:
    values = [[[score.results[entry.name].value for entry in criteria] for score in row] for row in scored.scores]
    indices = scored.record_indices
    sizes = np.array([len(record.responses) for record in scored.records])
    weights = 3 / (sizes + 1)  # The pairs of one ranking are not independent: see `ratings.iter_ranking_pairs`.
    prompts = {prompt: group for group, prompt in enumerate(dict.fromkeys(record.prompt for record in scored.records))}
    groups = np.array([prompts[record.prompt] for record in scored.records])
    return Comparisons(scored.compute_differences(values), weights[indices], groups[indices])


def _fit_model(
    criteria: Sequence[Criterion], comparisons: Comparisons, phrase_differences: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return the weights of the criteria and then of the selected phrases, their effects, and the phrases' columns."""
    prior = _build_prior(criteria)
    weights = bradley_terry.fit_weights(comparisons, prior)
    residuals = comparisons.weights * bradley_terry.compute_residuals(comparisons.differences @ weights)
    columns = phrases.select_phrases(phrase_differences, residuals, comparisons.groups)
    if columns:
        differences = np.hstack([comparisons.differences, phrase_differences[:, columns]])
        comparisons, prior = replace(comparisons, differences=differences), _build_prior(criteria, len(columns))
        weights = bradley_terry.fit_weights(comparisons, prior)
    effects = np.abs(weights) * bradley_terry.compute_scales(comparisons, prior)
    for index, criterion in enumerate(criteria):
        if criterion.fitted and (effects[index] < MIN_EFFECT or not comparisons.differences[:, index].any()):
            weights[index] = 0
        elif not criterion.fitted and not criterion.style:
            weights[index] = max(weights[index], MIN_RULE_WEIGHT)
    return weights, effects, columns


def _weigh_criteria(criteria: Sequence[Criterion], scored: ScoredRankings, notes: list[str]) -> FitResult:
    comparisons = _build_comparisons(criteria, scored)
    candidate_phrases, phrase_differences = phrases.find_candidates(scored)
    margins = np.zeros(len(scored.pairs))
    for held_out in comparisons.iter_folds():
        weights, _, columns = _fit_model(criteria, comparisons.select(~held_out), phrase_differences[~held_out])
        margins[held_out] = np.hstack([comparisons.differences, phrase_differences[:, columns]])[held_out] @ weights

    weights, effects, columns = _fit_model(criteria, comparisons, phrase_differences)
    rounded_weights = [float(f"{weight:.3g}") for weight in weights]
    weighted = []
    for index in sorted(range(len(criteria)), key=lambda index: -effects[index] if criteria[index].fitted else -np.inf):
        criterion, update = criteria[index], {"weight": rounded_weights[index]}
        if criterion.fitted and not criterion.style:
            update["required"] = bool(_is_general(criterion) or effects[index] >= MIN_REQUIRED_EFFECT)
        if rounded_weights[index] or not criterion.fitted:
            weighted.append(criterion.model_copy(update=update))
    if not weighted:
        raise Refused("The ranked replies differ in nothing that the criteria measure. Give guidelines or a judge.")
    agreement = summarize_agreement(Rubric.model_construct(criteria=tuple(weighted)), scored, margins)
    for column, weight in zip(columns, rounded_weights[len(criteria) :], strict=True):
        weighted.append(phrases.build_criterion(candidate_phrases[column], weight))
    rubric = Rubric(criteria=_merge([], weighted)[:MAX_CRITERIA])
    return FitResult(rubric, agreement, [*notes, *_list_warnings(rubric, agreement, scored)])


def _list_warnings(rubric: Rubric, agreement: Agreement, scored: ScoredRankings) -> list[str]:
    rules = {criterion.name for criterion in rubric.criteria if not criterion.fitted}
    warnings = [
        f"People's rankings go against {entry.name}. It is kept, with a low weight."
        for entry in agreement.criteria
        if entry.name in rules and entry.interval and entry.interval[1] < 0.5
    ]
    if missing_count := sum(len(score.missing) for row in scored.scores for score in row):
        warnings.append(f"{missing_count:,} judgments are missing, and count neither for nor against their replies.")
    if agreement.interval[0] <= 0.5:
        warnings.append("On rankings left out of the fit, the rubric is not shown to be better than chance.")
    return warnings
