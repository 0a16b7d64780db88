from django.apps import AppConfig

from webapp.runtime import sweeper


class ServingConfig(AppConfig):
    name = "webapp.serving"

    def ready(self) -> None:
        sweeper.register("webapp.serving.usage.flush_counts", every=1)
        sweeper.register("webapp.serving.usage.delete_expired_counts", every=3600)
