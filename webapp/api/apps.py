import pkgutil

from django.apps import AppConfig

from webapp.api import operations
from webapp.api.registry import add_router
from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper


class ApiConfig(AppConfig):
    name = "webapp.api"

    def ready(self) -> None:
        from webapp.accounts import personal

        for module in pkgutil.iter_modules(operations.__path__):
            add_router(module.name, f"webapp.api.operations.{module.name}.router")
        pages.add_panel("job", "webapp.api.stored_pages.render_job_panel")
        kinds.register(
            "completions-freeze",
            "webapp.api.jobs.freeze_completions",
            options="webapp.api.options.FreezeCompletionsJob",
            label="Freezing completions",
        )
        kinds.register(
            "fine-tuning-files",
            "webapp.api.jobs.prepare_fine_tuning",
            options="webapp.api.options.FineTuningFilesJob",
            label="Reading fine-tuning files",
        )
        personal.register("stored-completions", export="webapp.api.stored.export", erase="webapp.api.stored.erase")
        sweeper.register("webapp.api.models.delete_expired_rows", every=3600)
