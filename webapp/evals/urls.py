from django.urls import path

from webapp.evals.views import comparisons, runs

app_name = "evals"
urlpatterns = [
    path("benchmarks/", comparisons.show_table, name="table"),
    path("benchmarks/pair/", comparisons.compare_pair, name="pair"),
    path("benchmarks/new/", runs.create_run, name="new"),
    path("benchmarks/suite/<int:pk>/", runs.start_suite, name="suite"),
    path("benchmarks/test-set/<int:pk>/", runs.set_test_set, name="test_set"),
    path("benchmarks/runs/", runs.list_runs, name="runs"),
    path("benchmarks/runs/<int:pk>/", runs.show_run, name="run"),
    path("benchmarks/runs/<int:pk>/export.<str:kind>", runs.export_run, name="export"),
    path("benchmarks/runs/<int:pk>/repeat/", runs.repeat_run, name="repeat"),
    path("benchmarks/runs/<int:pk>/delete/", runs.delete_run, name="delete"),
]
