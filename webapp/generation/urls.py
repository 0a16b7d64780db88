from django.urls import path

from webapp.generation import views

app_name = "generation"
urlpatterns = [
    path("datasets/generate/", views.start_preview, name="generate"),
    path("datasets/generate/<int:pk>/confirm/", views.confirm_preview, name="confirm"),
]
