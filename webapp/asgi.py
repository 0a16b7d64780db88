"""The web process's application: static files, Django, and guarded sockets."""

import os
from importlib import import_module
from pathlib import Path

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")


def _build_application() -> object:
    django.setup(set_prefix=False)

    import django_htmx
    from channels.routing import ProtocolTypeRouter, URLRouter
    from channels.security.websocket import WebsocketDenier
    from django.conf import settings
    from django.urls import re_path
    from servestatic import ServeStaticASGI

    from webapp.accounts.access import is_authenticated
    from webapp.accounts.sockets import wrap_with_authentication
    from webapp.api.handler import ApiHandler
    from webapp.http.body_limit import limit_body_size

    http = ServeStaticASGI(limit_body_size(ApiHandler(), is_authenticated), max_age=0)
    for directory in [*settings.STATICFILES_DIRS, Path(django_htmx.__file__).parent / "static"]:
        http.add_files(directory, prefix=settings.STATIC_URL)
    modules = [import_module(f"{app}.urls") for app in settings.WHETSTONE_APPS]
    sockets = [route for module in modules for route in getattr(module, "websocket_urlpatterns", [])]
    sockets.append(re_path("", WebsocketDenier.as_asgi()))
    return ProtocolTypeRouter({"http": http, "websocket": wrap_with_authentication(URLRouter(sockets))})


application = _build_application()
