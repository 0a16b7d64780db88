from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds


class DocumentsConfig(AppConfig):
    name = "webapp.documents"

    def ready(self) -> None:
        pages.add_panel("job", "webapp.documents.views.render_job_result")
        kinds.register(
            "collection-import",
            "webapp.documents.importing.run_import",
            options="webapp.documents.options.ImportJob",
            label="Importing documents",
        )
