from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds


class GenerationConfig(AppConfig):
    name = "webapp.generation"

    def ready(self) -> None:
        pages.add_panel("job", "webapp.generation.views.render_job_result")
        pages.add_panel("collection_actions", "webapp.generation.views.render_collection_button")
        kinds.register(
            "dataset-generate",
            "webapp.generation.tasks.generate_dataset",
            options="webapp.generation.options.GenerateOptions",
            label="Generating a dataset",
        )
