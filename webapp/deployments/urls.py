from django.urls import path

from webapp.deployments.views import changes, deployments, refresh, usage

app_name = "deployments"
urlpatterns = [
    path("deployments/", deployments.list_deployments, name="list"),
    path("deployments/new/", changes.create_deployment, name="create"),
    path("deployments/<int:pk>/", deployments.show_deployment, name="detail"),
    path("deployments/<int:pk>/progress/", deployments.show_progress, name="progress"),
    path("deployments/<int:pk>/edit/", changes.edit_revision, name="edit"),
    path("deployments/<int:pk>/settings/", changes.edit_settings, name="settings"),
    path("deployments/<int:pk>/roll-out/", changes.roll_out, name="roll_out"),
    path("deployments/<int:pk>/roll-back/", changes.roll_back, name="roll_back"),
    path("deployments/<int:pk>/discard-candidate/", changes.discard_candidate, name="discard_candidate"),
    path("deployments/<int:pk>/score/", changes.score_replies, name="score"),
    path("deployments/<int:pk>/delete/", changes.delete_deployment, name="delete"),
    path("deployments/<int:pk>/refresh/", refresh.start_refresh, name="refresh"),
    path("deployments/<int:pk>/recipe/", refresh.edit_recipe, name="recipe"),
    path("deployments/notices/<int:pk>/dismiss/", refresh.dismiss_notice, name="dismiss"),
    path("usage/", usage.show_usage, name="usage"),
    path("usage/settings/", usage.list_prices_and_limits, name="prices_and_limits"),
    path("usage/models/<int:pk>/", usage.edit_prices, name="prices"),
    path("usage/keys/<int:pk>/", usage.edit_key_limits, name="key_limits"),
]
