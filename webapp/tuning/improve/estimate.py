"""How many tokens an Improve job will have its teacher and its judge read and write, before it starts."""

from dataclasses import dataclass
from statistics import fmean

from evaluation.rubrics.feedback import GENERAL_QUESTIONS
from evaluation.rubrics.guidelines import split_rules
from evaluation.rubrics.schema import MAX_CRITERIA, MAX_TEXT_LENGTH, Criterion, Rubric
from evaluation.rubrics.scoring import CHARACTERS_PER_TOKEN, RubricScorer
from inference.messages import make_assistant_message
from training.config.estimate import count_steps
from training.improve.config import DEFAULT_CONFIG
from training.improve.prompts import count_held_out
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets import test_sets
from webapp.rubrics.filters import compile_filter
from webapp.rubrics.lookup import resolve_rubric
from webapp.rubrics.scoring import build_judge
from webapp.tuning import planning
from webapp.tuning.improve import teacher
from webapp.tuning.improve.actions import needs_fit
from webapp.tuning.improve.options import ImproveSources
from webapp.tuning.improve.sentences import list_phrases
from webapp.tuning.recipe import Recipe

TEMPLATE_TOKENS = 20  # that a chat template adds to a request
REPLY_SHARE = 0.5  # of its token limit, that a reply takes
ATTEMPTS_PER_DEMONSTRATION = 1.5
SENTENCE_REQUEST_TOKENS = 400  # for each criterion that a sentence can meet
TAILORED_REQUEST_TOKENS = 240  # for each demonstration and each such criterion without a condition or a phrase
GENERATED_PROMPT_TOKENS = 200  # for each prompt, with its request
DRAFT_TOKENS = 600  # for each rule that the judge drafts a criterion for, with the request's examples
CHECKED_REPLIES = 2 * DEFAULT_CONFIG.check_prompts * DEFAULT_CONFIG.check_samples


@dataclass(frozen=True)
class TokenEstimate:
    """Prompt and completion tokens together, with nothing cached and every conditional rule applying."""

    teacher: str = ""
    teacher_tokens: int = 0
    judge: str = ""
    judge_tokens: int = 0

    def __str__(self) -> str:
        costs = [
            f"about {tokens:,} tokens of the {role} {name}" if tokens else f"no {role} tokens"
            for role, name, tokens in (
                ("teacher", self.teacher, self.teacher_tokens),
                ("judge", self.judge, self.judge_tokens),
            )
        ]
        return f"This run uses {' and '.join(costs)}."


def estimate_tokens(recipe: Recipe) -> TokenEstimate:
    sources, config = recipe.improve or ImproveSources(), DEFAULT_CONFIG
    criteria = _list_expected_criteria(recipe, sources)
    sample = [record for record in planning.sample_records(recipe.versions) if record.context]
    given_count = sum(version.records for version in recipe.versions)
    generated_count = max(0, config.min_prompts - given_count) if criteria or sources.teacher else 0
    teacher_name, teacher_tokens = sources.teacher or recipe.model, generated_count * GENERATED_PROMPT_TOKENS
    if not (criteria and sample):
        return TokenEstimate(teacher_name, _round(teacher_tokens))

    rubric = Rubric.model_construct(criteria=tuple(criteria))
    held_out_count = count_held_out(given_count + generated_count)
    prompt_count = min(given_count + generated_count - held_out_count, config.get_max_prompts(rubric.needs_judge))
    demonstration_count = min(prompt_count, config.demonstration_count) if rubric.has_pass_criteria else 0
    reply_tokens = round(REPLY_SHARE * teacher.get_max_reply_tokens(criteria))
    prompt_characters = fmean(len(str(record.tools or "")) + _count_characters(record) for record in sample)
    request_tokens = (
        TEMPLATE_TOKENS + (prompt_characters + len(teacher.describe_rules(criteria))) / CHARACTERS_PER_TOKEN
    )
    teacher_tokens += round(demonstration_count * ATTEMPTS_PER_DEMONSTRATION * (request_tokens + reply_tokens))
    content_criteria = [entry for entry in criteria if entry.kind in ("contains", "regex", "question")]
    teacher_tokens += SENTENCE_REQUEST_TOKENS * len(content_criteria)
    tailored_count = sum(c.expect and not (c.is_conditional or list_phrases(c)) for c in content_criteria)
    teacher_tokens += TAILORED_REQUEST_TOKENS * demonstration_count * tailored_count
    if not sources.judge:
        return TokenEstimate(teacher_name, _round(teacher_tokens))

    settings = config.to_rule_settings(recipe.settings, any(criterion.question for criterion in criteria))
    test_count = test_sets.find_test_set(sources.test_set).records if sources.test_set else held_out_count
    reply_count = 2 * demonstration_count + CHECKED_REPLIES + 2 * test_count
    reply_count += count_steps(prompt_count, settings) * settings.batch_size * (settings.samples + 1)
    judge_tokens = 0
    if needs_fit(sources, recipe.versions):
        reply_count += round(given_count * fmean(len(record.responses) for record in sample))
        judge_tokens = DRAFT_TOKENS * len(criteria)
    scorer = RubricScorer(rubric, build_judge(catalog.find_model(sources.judge)), compile_filter)
    tokens_per_prompt, tokens_per_reply = _estimate_judge_costs(scorer, sample, reply_tokens)
    judge_tokens += round((prompt_count + test_count) * tokens_per_prompt + reply_count * tokens_per_reply)
    return TokenEstimate(teacher_name, _round(teacher_tokens), sources.judge, _round(judge_tokens))


def _list_expected_criteria(recipe: Recipe, sources: ImproveSources) -> list[Criterion]:
    """Return the rubric's criteria, and a question for each one that a fit may add."""
    criteria = list(resolve_rubric(sources.rubric).rubric.criteria) if sources.rubric else []
    questions = [rule[:MAX_TEXT_LENGTH] for rule in split_rules(sources.guidelines)]
    if sources.judge and any(version.pairs for version in recipe.versions):
        questions += GENERAL_QUESTIONS.values()
    criteria += [Criterion(name=f"drafted {index}", question=text) for index, text in enumerate(questions)]
    return criteria[:MAX_CRITERIA]


def _estimate_judge_costs(scorer: RubricScorer, sample: list[Record], reply_tokens: int) -> tuple[float, float]:
    """Return the judge's tokens for the conditions of one prompt, and for the questions about one reply."""
    reply = make_assistant_message("x" * reply_tokens * CHARACTERS_PER_TOKEN)
    cases = [(record, reply) for record in sample]
    once, twice = scorer.estimate_judge_tokens(cases), scorer.estimate_judge_tokens(2 * cases)
    return (2 * once - twice) / len(cases), (twice - once) / len(cases)


def _count_characters(record: Record) -> int:
    return sum(len(turn["content"]) for turn in record.context)


def _round(token_count: int) -> int:
    """Keep two significant digits."""
    return round(token_count, 2 - len(str(token_count)))
