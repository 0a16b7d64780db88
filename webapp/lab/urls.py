from django.urls import path

from webapp.lab import views

app_name = "lab"
urlpatterns = [
    path("lab/", views.show_home, name="home"),
    path("lab/train/", views.train, name="train"),
    path("lab/train/name/", views.check_name, name="check_name"),
    path("lab/study/", views.compare_smoothing, name="study"),
    path("lab/measure/", views.measure, name="measure"),
    path("lab/models/<int:pk>/arpa/", views.download_arpa, name="arpa"),
    path("lab/<slug:slug>/", views.show_tool, name="tool"),
]
