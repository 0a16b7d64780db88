from django.urls import path

from webapp.catalog import views

app_name = "catalog"
urlpatterns = [
    path("models/", views.model_list, name="list"),
    path("models/add/", views.add, name="add"),
    path("models/<int:pk>/", views.detail, name="detail"),
    path("models/<int:pk>/change/", views.change, name="change"),
    path("models/<int:pk>/export/", views.export, name="export"),
    path("models/exports/<int:pk>/", views.download, name="download"),
]
