from django.urls import path

from webapp.documents import views

app_name = "documents"
urlpatterns = [
    path("collections/", views.list_collections, name="list"),
    path("collections/import/", views.import_documents, name="import"),
    path("collections/<int:pk>/", views.show_collection, name="collection"),
    path("collections/<int:pk>/document/", views.show_document, name="document"),
    path("collections/<int:pk>/remove/", views.remove_document, name="remove"),
    path("collections/<int:pk>/delete/", views.delete_collection, name="delete"),
]
