from django.apps import AppConfig

from webapp.http import pages
from webapp.runtime import sweeper

RULE_STEPS = [  # its title, its explanation, its page, and the function that says whether it is done
    (
        "Write a rubric",
        "Say what a right answer is, as checks in code or questions for a judge.",
        "rubrics:list",
        "webapp.site.rule_steps.describe_rubrics",
    ),
    (
        "Import a test set",
        "Your own cases, which are scored whole and never trained on.",
        "datasets:import",
        "webapp.site.rule_steps.describe_test_sets",
    ),
    (
        "Teach a model the rubric",
        "Improve needs only prompts and a teacher, and gives a verdict on the test set.",
        "tuning:improve",
        "webapp.site.rule_steps.describe_improved_models",
    ),
    (
        "Deploy it",
        "Applications call one name, and you can roll back.",
        "deployments:list",
        "webapp.deployments.views.steps.describe_rollouts",
    ),
]


class SiteConfig(AppConfig):
    name = "webapp.site"

    def ready(self) -> None:
        for order, step in enumerate(RULE_STEPS):
            pages.add_step(*step, order=order, path="rules")
        sweeper.register("webapp.storage.files.purge_cache", every=60, on_workers=True)
        sweeper.register("webapp.site.retention.delete_expired_logs", every=24 * 3600)
