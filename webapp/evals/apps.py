from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds


class EvalsConfig(AppConfig):
    name = "webapp.evals"

    def ready(self) -> None:
        from webapp.datasets.curation import benchmarks

        pages.add_panel("model", "webapp.evals.panels.render_model_panel", order=30)
        pages.add_panel("job", "webapp.evals.panels.render_job_panel", order=30)
        pages.add_panel("version", "webapp.evals.panels.render_version_panel", order=70)
        pages.add_step(
            "Run benchmarks",
            "See whether the tuned model beats its parent, and whether it lost anything.",
            "evals:table",
            "webapp.evals.panels.describe_result_count",
            order=70,
        )
        kinds.register(
            "evaluate",
            "webapp.evals.jobs.run_evaluation_job",
            list_page="evals:table",
            options="webapp.evals.options.EvaluationJob",
            label="Benchmark",
        )
        benchmarks.register(
            of_benchmark="webapp.evals.passages.load_benchmark_items",
            of_run="webapp.evals.passages.load_run_items",
            runs="webapp.evals.passages.list_runs",
        )
