from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds


class TuningConfig(AppConfig):
    name = "webapp.tuning"

    def ready(self) -> None:
        pages.add_panel("job", "webapp.tuning.panels.render_job_panel", order=20)
        pages.add_panel("job", "webapp.tuning.labelling.views.render_job_panel", order=20)
        pages.add_panel("model_actions", "webapp.tuning.panels.render_model_actions")
        pages.add_panel("model", "webapp.tuning.panels.render_model_panel", order=10)
        pages.add_panel("model", "webapp.tuning.panels.render_answer_format_panel", order=15)
        pages.add_panel("version", "webapp.tuning.panels.render_improve_panel", order=10)
        pages.add_panel("version", "webapp.tuning.panels.render_version_panel")
        pages.add_step(
            "Improve a model",
            "One button turns the rankings into a better model, with a verdict.",
            "tuning:improve",
            "webapp.tuning.panels.format_tuned_model_count",
            order=60,
        )
        kinds.register(
            "train",
            "webapp.tuning.running.train",
            options="webapp.tuning.options.TrainJob",
            list_page="tuning:list",
            queue="training",
            label="Training",
            outcome="webapp.tuning.curves.get_outcome",
        )
        kinds.register(
            "label",
            "webapp.tuning.labelling.job.run_labelling",
            options="webapp.tuning.labelling.options.LabelJob",
            label="Model labelling",
        )
