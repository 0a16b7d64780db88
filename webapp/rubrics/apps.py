from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper


class RubricsConfig(AppConfig):
    name = "webapp.rubrics"

    def ready(self) -> None:
        from webapp.datasets.curation import rubric_filter

        rubric_filter.register(
            build="webapp.rubrics.record_filter.RubricRecordFilter",
            list_rubrics="webapp.rubrics.lookup.list_rubric_choices",
            list_judges="webapp.rubrics.lookup.list_judge_choices",
        )
        pages.add_panel("job", "webapp.rubrics.views.render_job_panel")
        kinds.register(
            "rubric-fit",
            "webapp.rubrics.jobs.run_fit",
            options="webapp.rubrics.options.FitOptions",
            label="Fitting a rubric",
        )
        kinds.register(
            "rubric-agreement",
            "webapp.rubrics.jobs.run_agreement",
            options="webapp.rubrics.options.AgreementOptions",
            label="Agreement of a rubric",
        )
        sweeper.register("webapp.rubrics.cache.delete_expired", every=3600)
