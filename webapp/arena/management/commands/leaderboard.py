from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

from inference.errors import Refused
from webapp.arena.models import VoteSource
from webapp.runtime import commands


class Command(commands.Command):
    help = "Rate models with Bradley-Terry, from this site's votes or from a file."

    def add_arguments(self, parser: ArgumentParser) -> None:
        where = parser.add_mutually_exclusive_group()
        where.add_argument(
            "--votes", type=Path, metavar="FILE", help="with model_a/model_b/winner or left/right/winner"
        )
        where.add_argument("--source", choices=VoteSource.values, default=VoteSource.BLIND, help="(default: blind)")
        parser.add_argument("--style", action="store_true", help="take out the effect of length and Markdown")

    def handle(self, *, votes: Path | None, source: str, style: bool, **options: Any) -> None:
        from evaluation.ratings import fit_ratings  # These bring NumPy, and `--help` loads every command.
        from webapp.arena import standings, vote_files

        if votes is None:
            ratings = standings.compute_standing(source, style).board.ratings
        elif style:
            raise Refused("--style needs the texts of the answers, which are not read from a file of votes.")
        else:
            outcomes, left_out = vote_files.read_votes(votes)
            ratings = fit_ratings(outcomes).ratings
            for reason, count in left_out.items():
                self.stderr.write(f"Rows left out: {count:,} {reason}.")
        tables = [
            commands.format_table(
                ["Rank", "Model", "Rating", "95% interval", "Votes"],
                [
                    [
                        rating.rank,
                        _escape_name(rating.model),
                        f"{rating.rating:.0f}",
                        f"{rating.low:.0f} to {rating.high:.0f}",
                        rating.votes,
                    ]
                    for rating in ratings
                    if rating.group == group
                ],
            )
            for group in sorted({rating.group for rating in ratings})
        ]
        apart = "\n\nNo chain of votes joins the next models to those above, so their ratings cannot be compared.\n"
        self.report([asdict(rating) for rating in ratings], apart.join(tables) or "There are no votes yet.")


def _escape_name(name: str) -> str:
    return name if name.isprintable() else repr(name)
