from django.apps import AppConfig
from django.db.models.signals import post_save, pre_delete

from webapp.api.registry import add_router
from webapp.http import pages
from webapp.jobs import kinds
from webapp.tuning import labelling


class AnnotateConfig(AppConfig):
    name = "annotate"

    def ready(self) -> None:
        from annotate import feedback
        from webapp.accounts import personal
        from webapp.datasets.models import SharedExchange

        pages.add_step(
            "Make a project",
            "Pick prompts and models. A job samples several responses to each prompt.",
            "annotate:create",
            "annotate.views.projects.describe_project_count",
            order=30,
        )
        pages.add_step(
            "Rank the responses",
            "Annotators put them in order, blind and shuffled, and can rewrite the best one.",
            "annotate:queues",
            "annotate.views.projects.describe_answer_count",
            order=40,
        )
        pages.add_panel("job", "annotate.views.projects.render_job_panel")
        for kind, function, schema, label in (
            ("annotate.add", "add_tasks", "AddTasksJob", "Add tasks"),
            ("annotate.restate", "recompute_task_states", "ProjectJob", "Apply a project's settings"),
            ("annotate.freeze", "freeze_project", "FreezeJob", "Freeze a project"),
            ("annotate.improve", "start_improve", "ImproveJob", "Freeze a project for Improve"),
        ):
            kinds.register(kind, f"{self.name}.jobs.{function}", options=f"{self.name}.options.{schema}", label=label)
        labelling.register_project_source("annotate.judging.ProjectSource")
        kinds.register(  # Under this kind 0.2.0 stored what is now the labelling job.
            "annotate.judge",
            "webapp.tuning.labelling.job.run_labelling",
            options="webapp.tuning.labelling.options.LabelJob",
            label="Model labelling",
        )
        add_router("projects", "annotate.api.router")
        personal.register("rankings", export="annotate.personal.export", erase="annotate.personal.erase")
        post_save.connect(feedback.on_share, SharedExchange)
        pre_delete.connect(feedback.on_withdraw, SharedExchange)
