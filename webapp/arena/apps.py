from django.apps import AppConfig

from webapp.http import pages


class ArenaConfig(AppConfig):
    name = "webapp.arena"
    label = "compare"  # Stored data uses this label: table names, migrations and backups.

    def ready(self) -> None:
        from webapp.accounts import personal

        pages.add_panel("model", "webapp.arena.views.matches.render_model_panel", order=20)
        pages.add_step(
            "Hold a blind match",
            "Let people choose between a tuned model and its parent, then promote the winner.",
            "arena:arena",
            "webapp.arena.views.matches.describe_blind_vote_count",
            order=80,
        )
        personal.register("arena", export="webapp.arena.personal.export", erase="webapp.arena.personal.erase")
