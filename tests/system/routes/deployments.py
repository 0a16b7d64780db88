from webapp.catalog import revisions
from webapp.catalog.models import Deployment, LanguageModel

PAGES = "detail progress edit settings roll_out roll_back discard_candidate score delete refresh recipe"
ROUTES = {
    "admin": f"""{" ".join(f"deployments:{page}" for page in PAGES.split())} deployments:list deployments:create
        deployments:dismiss deployments:usage deployments:prices_and_limits deployments:prices deployments:key_limits
        annotate:rank_disagreements""",
}
API = {
    "admin": """list_deployments create_deployment get_deployment update_deployment delete_deployment
        roll_back_deployment refresh_deployment change_refresh_recipe get_usage set_model_prices list_key_limits
        set_key_limits""",
}


def parameters(users):
    deployment, model = Deployment.objects.create(name="support"), LanguageModel.objects.get(name="parent")
    with revisions.lock_deployment(deployment):
        revisions.activate(deployment, revisions.add_revision(deployment, model=model))
    rows = dict.fromkeys(
        [*(f"deployments:{page}" for page in PAGES.split()), "annotate:rank_disagreements"], deployment
    )
    rows |= {
        "deployments:prices": model,
        "deployments:key_limits": users.user.api_keys.get(),
        "deployments:dismiss": model,
    }
    return {name: {"pk": row.pk} for name, row in rows.items()}
