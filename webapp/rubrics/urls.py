from django.urls import path

from webapp.rubrics import views

app_name = "rubrics"
urlpatterns = [
    path("rubrics/", views.list_rubrics, name="list"),
    path("rubrics/new/", views.edit_rubric, name="new"),
    path("rubrics/try/", views.try_rubric, name="try"),
    path("rubrics/import/", views.import_rubric, name="import"),
    path("rubrics/fit/", views.fit_rubric, name="fit"),
    path("rubrics/<int:pk>/", views.show_rubric, name="detail"),
    path("rubrics/<int:pk>/edit/", views.edit_rubric, name="edit"),
    path("rubrics/<int:pk>/export/", views.export_rubric, name="export"),
    path("rubrics/<int:pk>/agreement/", views.measure_agreement, name="agreement"),
    path("rubrics/<int:pk>/delete/", views.delete_rubric, name="delete"),
    path("rubrics/reports/<int:pk>/", views.show_report, name="report"),
    path("rubrics/reports/<int:pk>/correct/", views.correct_judgment, name="correct"),
]
