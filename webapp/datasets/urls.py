from django.urls import path

from webapp.datasets.views import browsing, curating, feedback, importing

app_name = "datasets"
urlpatterns = [
    path("datasets/", browsing.list_datasets, name="list"),
    path("datasets/import/", importing.choose_file, name="import"),
    path("datasets/import/preview/", importing.preview, name="preview"),
    path("datasets/feedback/", feedback.show_feedback, name="feedback"),
    path("datasets/feedback/review/", feedback.review, name="review"),
    path("datasets/<int:pk>/", browsing.show_overview, name="version"),
    path("datasets/<int:pk>/records/", browsing.list_records, name="records"),
    path("datasets/<int:pk>/records/<int:number>/", curating.edit, name="edit"),
    path("datasets/<int:pk>/curate/", curating.curate, name="curate"),
    path("datasets/<int:pk>/left-out/", browsing.show_omitted_records, name="left_out"),
    path("datasets/<int:pk>/skipped/", browsing.list_skipped_rows, name="skipped"),
    path("datasets/<int:pk>/card/", browsing.show_card, name="card"),
    path("datasets/<int:pk>/download/", browsing.export, name="download"),
    path("datasets/<int:pk>/delete/", browsing.delete, name="delete"),
]
