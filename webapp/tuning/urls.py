from django.urls import path

from webapp.tuning import views
from webapp.tuning.improve import views as improve_views
from webapp.tuning.labelling.views import start_labelling

app_name = "tuning"
urlpatterns = [
    path("tuning/", views.list_runs, name="list"),
    path("tuning/improve/", improve_views.start_improve, name="improve"),
    path("tuning/improve/estimate/", improve_views.estimate_improve, name="improve_estimate"),
    path("tuning/overlay/", views.compare_runs, name="overlay"),
    path("tuning/score/", views.score, name="score"),
    path("tuning/label/", start_labelling, name="label"),
    path("tuning/new/<slug:method>/", views.start_training, name="new"),
    path("tuning/new/<slug:method>/estimate/", views.estimate, name="estimate"),
]
