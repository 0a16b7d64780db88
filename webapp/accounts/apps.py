from django.apps import AppConfig

from webapp.runtime import sweeper


class AccountsConfig(AppConfig):
    name = "webapp.accounts"

    def ready(self) -> None:
        sweeper.register("webapp.accounts.actions.delete_expired_rows", every=3600)
        sweeper.register("webapp.accounts.idempotency.renew_leases", every=3)
