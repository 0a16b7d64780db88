from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper


class CatalogConfig(AppConfig):
    name = "webapp.catalog"

    def ready(self) -> None:
        pages.add_panel("job", "webapp.catalog.views.render_job_panel", order=10)
        pages.add_step(
            "Add a model",
            "From the Hugging Face Hub, a directory, a GGUF or ARPA file, or another server.",
            "catalog:list",
            "webapp.catalog.views.describe_ready_models",
            order=10,
        )
        kinds.register(
            "prepare",
            "webapp.catalog.preparing.prepare",
            options="webapp.catalog.options.PrepareOptions",
            label="Adding a model",
        )
        kinds.register(
            "export",
            "webapp.catalog.exporting.run_export",
            options="webapp.catalog.options.ExportOptions",
            label="Exporting a model",
        )
        sweeper.register("webapp.catalog.measuring.refresh_info", every=20)
