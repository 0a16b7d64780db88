"""Criteria, a reward and a scripted teacher for the tests of Improve from rules."""

from evaluation.rubrics.schema import validate_rubric
from evaluation.rubrics.scoring import RubricScorer
from webapp.rubrics.filters import compile_filter
from webapp.tuning.improve.rules import RuleReward

ABOUT_CATS = {"name": "mentions-vet", "contains": "vet", "where": '"cat" in prompt'}
SHORT = {"name": "short", "max_words": 8}


def make_reward(*criteria, **insertions):
    scorer = RubricScorer(validate_rubric({"criteria": list(criteria)}), None, compile_filter)
    return RuleReward(scorer, {name.replace("_", "-"): [text] for name, text in insertions.items()})


def write_teacher_reply(body):
    """Like a small model, it writes a sentence for one rule on request, and ignores the rules in its replies."""
    return "See a vet." if "one short sentence" in body["messages"][0]["content"] else "It naps. It eats a lot of food."
