from inference.errors import NotFound
from webapp.catalog.actions import NAME
from webapp.catalog.models import Deployment


def find_deployment(name: str) -> Deployment:
    if NAME.fullmatch(name) and (deployment := Deployment.objects.filter(name=name).first()):
        return deployment
    raise NotFound(f"There is no deployment called {name[:100]!r}.")


def find_by_id(pk: int) -> Deployment:
    if deployment := Deployment.objects.filter(pk=pk).first():
        return deployment
    raise NotFound("The deployment has been deleted.")
