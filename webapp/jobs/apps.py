from django.apps import AppConfig

from webapp.runtime import sweeper


class JobsConfig(AppConfig):
    name = "webapp.jobs"

    def ready(self) -> None:
        sweeper.register("webapp.jobs.sweeps.recover_jobs", every=3)
        sweeper.register("webapp.jobs.sweeps.clean_up", every=3600)
