from django.conf import settings
from django.urls import include, path

from webapp.site import views

urlpatterns = [
    path("", views.start, name="start"),
    path("overview/", views.overview, name="overview"),
    path("status/", views.status, name="status"),
    path("healthz", views.healthz, name="healthz"),
    path("metrics", views.metrics, name="metrics"),
    *[path("", include(f"{app}.urls")) for app in settings.WHETSTONE_APPS],
]

handler400 = "webapp.http.error_pages.handle_bad_request"
handler403 = "webapp.http.error_pages.handle_forbidden"
handler404 = "webapp.http.error_pages.handle_not_found"
handler500 = "webapp.http.error_pages.handle_server_error"
