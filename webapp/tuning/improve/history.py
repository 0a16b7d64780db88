"""A model's rounds of Improve: what each cost in rankings, and what it won."""

from dataclasses import dataclass

from training import verdict
from webapp.arena.actions import matches
from webapp.catalog.models import LanguageModel
from webapp.http import charts
from webapp.tuning.improve import actions


@dataclass(frozen=True)
class Round:
    model: LanguageModel
    rankings: int  # spent on this round and all before it
    estimate: verdict.Comparison
    votes: matches.MatchScore

    @property
    def has_win_rate(self) -> bool:
        """A round that learned rules has a pass rate instead."""
        return self.estimate.measure == "win_rate"


def load_rounds(model: LanguageModel) -> list[Round]:
    stages = actions.list_rounds(model)
    return [
        Round(
            stage,
            sum(version.records for version in actions.list_rankings(stages[: number + 1])),
            verdict.load_comparison(stage.held_out),
            matches.compute_match_score(stage, stage.parent or stage),
        )
        for number, stage in enumerate(stages)
    ]


def draw_chart(history: list[Round]) -> str:
    """Each point is a round's win rate over the model of the round before."""
    series = {
        "Estimated": [(entry.rankings, entry.estimate.after) for entry in history if entry.has_win_rate],
        "In a blind match": [(entry.rankings, entry.votes.win_rate.value) for entry in history if entry.votes.votes],
    }
    visible_series = {name: points for name, points in series.items() if points}
    title = "Win rate over the round before"
    return charts.draw_line_chart(
        title, visible_series, x_title="Rankings spent", y_title=title, value_format=charts.format_percent
    )
