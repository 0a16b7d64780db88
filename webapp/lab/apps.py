from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds


class LabConfig(AppConfig):
    name = "webapp.lab"

    def ready(self) -> None:
        pages.add_panel("model", "webapp.lab.panels.render_measurements", order=60)
        pages.add_panel("model_actions", "webapp.lab.panels.render_model_buttons", order=60)
        pages.add_panel("job", "webapp.lab.panels.render_job_result")
        kinds.register(
            "ngram-train",
            "webapp.lab.tasks.train",
            options="webapp.lab.options.NgramJob",
            label="Training an n-gram model",
        )
        kinds.register(
            "ngram-study",
            "webapp.lab.tasks.compare_smoothing",
            options="webapp.lab.options.StudyJob",
            label="Comparing orders and smoothing",
        )
        kinds.register(
            "perplexity",
            "webapp.lab.tasks.measure",
            options="webapp.lab.options.PerplexityJob",
            label="Measuring perplexity",
        )
