from typing import Any

from django import template

from webapp.catalog.models import LanguageModel
from webapp.evals import formatting

register = template.Library()
register.filter("score", formatting.format_score)
register.filter("interval", formatting.format_interval)
register.filter("p_value", formatting.format_p_value)
register.filter("metrics", formatting.list_metrics)


@register.inclusion_tag("evals/_regressions.html")
def regressions(model: LanguageModel) -> dict[str, Any]:
    """Show the regressions to know about before promoting `model`. Stale results count for nothing."""
    current = list(model.evaluations.current())
    runs = [run for run in current if not run.is_stale]
    return {
        "model": model,
        "stale": len(current) - len(runs),
        "compared": sum(run.baseline_id is not None for run in runs),
        "worse": [run for run in runs if run.baseline_id and run.regressed],
        "all_seen": [run for run in runs if run.summary["contaminated"] == run.summary["count"]],
    }
