from django.apps import AppConfig

from webapp.api.registry import add_router
from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper

PACKAGE = "webapp.deployments"
JOB_KINDS = {  # its function, the class of its options, and its label
    "deployment-gate": ("gate.run_gate", "GateOptions", "Testing a revision"),
    "deployment-score": ("replies.score_replies", "ScoringOptions", "Scoring a rollout"),
    "deployment-refresh": ("refresh.collect_and_train", "RefreshOptions", "Refreshing a deployment"),
    "deployment-offer": ("refresh.offer_candidate", "OfferOptions", "Testing a refreshed model"),
    "deployment-notify": ("webhooks.send_notification", "NotificationOptions", "Calling a webhook"),
}
OVERVIEW_STEPS = [  # its title, its explanation, its page, and the function that says whether it is done
    (
        "Deploy the model that you use today",
        "Add the hosted model, and point your application at the deployment’s name.",
        "deployments:create",
        "describe_deployments",
    ),
    ("Store its traffic", "Requests with store=true become training data.", "api:stored", "describe_traffic"),
    (
        "Choose a test set",
        "Import cases with expected answers, and choose them in the deployment’s settings.",
        "deployments:list",
        "describe_gates",
    ),
    (
        "Tune a model on the traffic",
        "Refresh trains one, runs the test set, and offers it as a candidate.",
        "deployments:list",
        "describe_tuned_revisions",
    ),
    (
        "Roll it out",
        "Shadow traffic, then a share, then all, with the hosted model as its fallback.",
        "deployments:list",
        "describe_rollouts",
    ),
]


class DeploymentsConfig(AppConfig):
    name = PACKAGE

    def ready(self) -> None:
        pages.add_panel("overview", f"{PACKAGE}.views.refresh.render_notices")
        pages.add_panel("job", f"{PACKAGE}.views.deployments.render_job_panel")
        pages.add_panel("model_actions", f"{PACKAGE}.views.deployments.render_deploy_button")
        for order, (title, about, url_name, achieved) in enumerate(OVERVIEW_STEPS):
            pages.add_step(title, about, url_name, f"{PACKAGE}.views.steps.{achieved}", order=order, path="hosted")
        add_router("deployments", f"{PACKAGE}.api.router")
        add_router("usage", f"{PACKAGE}.api.usage_router")
        for name, (function, options, label) in JOB_KINDS.items():
            kinds.register(name, f"{PACKAGE}.{function}", options=f"{PACKAGE}.options.{options}", label=label)
        sweeper.register(f"{PACKAGE}.sweeps.advance_refreshes", every=5)
        sweeper.register(f"{PACKAGE}.sweeps.score_rollouts", every=300)
