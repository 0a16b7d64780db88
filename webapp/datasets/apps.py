from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper


class DatasetsConfig(AppConfig):
    name = "webapp.datasets"

    def ready(self) -> None:
        from webapp.accounts import personal

        pages.add_panel("job", "webapp.datasets.views.panels.render_job_result")
        pages.add_step(
            "Freeze a dataset",
            "Freeze a project's rankings or shared feedback into a version, or import a file.",
            "datasets:list",
            "webapp.datasets.views.panels.format_version_count",
            order=50,
        )
        for kind, function, schema, label in (
            ("dataset-import", "import_upload", "ImportJob", "Dataset import"),
            ("dataset-download", "download_from_hub", "HubOptions", "Dataset download"),
            ("dataset-derive", "derive", "DeriveJob", "Deriving a dataset"),
            ("feedback-freeze", "freeze_feedback", "FeedbackOptions", "Freezing feedback"),
        ):
            kinds.register(kind, f"{self.name}.tasks.{function}", options=f"{self.name}.options.{schema}", label=label)
        personal.register(
            "shared-exchanges", export="webapp.datasets.personal.export", erase="webapp.datasets.sharing.withdraw_all"
        )
        sweeper.register("webapp.datasets.versions.discard_abandoned", every=60)
