"""Settings, all from the environment. docs/reference.md lists them."""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from inference.home import get_home
from webapp.runtime.environment import load_or_generate_secret, require_team_extra

env = environ.Env()

HOME = get_home()
HOME.mkdir(mode=0o700, parents=True, exist_ok=True)
os.environ["WHETSTONE_HOME"] = str(HOME)
_package = Path(__file__).parent
# A wheel carries templates and static files inside the package; a checkout has them beside it.
ASSETS = _package / "assets" if (_package / "assets").is_dir() else _package.parent

DEBUG = env.bool("WHETSTONE_DEBUG", False)
SECRET_KEY = env.str("SECRET_KEY", "") or load_or_generate_secret(HOME / "secret")

# Addresses

PUBLIC_URL: str = env.str("PUBLIC_URL", "").rstrip("/")
_public = urlsplit(PUBLIC_URL)
if PUBLIC_URL and (_public.scheme not in ("http", "https") or not _public.hostname or _public.path):
    raise ImproperlyConfigured(f"PUBLIC_URL must look like https://whetstone.example.org, not {PUBLIC_URL}.")
_hosts = ["localhost", "127.0.0.1", "::1", _public.hostname]
ALLOWED_HOSTS = [f"[{host}]" if ":" in host else host for host in _hosts if host]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL] if PUBLIC_URL else []
CSRF_FAILURE_VIEW = "webapp.http.error_pages.handle_csrf_failure"
# Browsers share cookies between a host's ports, so the usual names would clash with other local applications.
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = "whetstone_session", "whetstone_csrf"

# HSTS for a whole domain is not this application's to declare.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
if _public.scheme == "https":
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
    SECURE_REDIRECT_EXEMPT = ["^healthz$", "^metrics$"]
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_HSTS_SECONDS = 365 * 24 * 3600
elif not PUBLIC_URL:  # On loopback there is no TLS to insist on.
    SILENCED_SYSTEM_CHECKS += ["security.W004", "security.W008", "security.W012", "security.W016"]

# Services

if env.str("DATABASE_URL", ""):
    require_team_extra("psycopg", "DATABASE_URL")
    _database: dict[str, Any] = env.db_url("DATABASE_URL") | {"CONN_HEALTH_CHECKS": True}
    if "postgresql" not in _database["ENGINE"]:
        raise ImproperlyConfigured("DATABASE_URL must be a postgres:// URL. Leave it unset for SQLite.")
    # The pool doubles its wait between reconnections for `reconnect_timeout`, and tries no other way meanwhile.
    _pool = {"min_size": 1, "max_size": 20, "timeout": 10, "reconnect_timeout": 10}
    _database["OPTIONS"] = {"pool": _pool, "connect_timeout": 5} | _database.get("OPTIONS", {})
else:
    (HOME / "whetstone.sqlite3").touch(mode=0o600)  # Chats are private, also in a directory that others can read.
    # Rows of a few kilobytes waste much of smaller pages. What a person deletes must not stay in free ones.
    _pragmas = "PRAGMA page_size=16384; PRAGMA journal_mode=WAL; PRAGMA secure_delete=ON"
    _database = {
        "ENGINE": "webapp.storage.sqlite",
        "NAME": HOME / "whetstone.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30, "init_command": _pragmas},
    }
DATABASES = {"default": _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

REDIS_URL: str = env.str("REDIS_URL", "")
BROKER_FILE = HOME / "broker.sqlite3"
BROKER_URL: str = env.str("BROKER_URL", "") or REDIS_URL or f"sqla+sqlite:///{BROKER_FILE}"
if BROKER_URL.startswith("redis"):
    require_team_extra("redis", "A Redis broker")
_layer: dict[str, Any] = {"BACKEND": "channels.layers.InMemoryChannelLayer"}
if REDIS_URL:
    require_team_extra("channels_redis", "REDIS_URL")
    # The socket's time-out must outlast the layer's blocking read of five seconds.
    _redis = {"address": REDIS_URL, "socket_timeout": 30, "socket_connect_timeout": 5}
    _redis["max_connections"] = 1000  # Past its default of 100 commands at once, redis-py raises and does not wait.
    # All of a process's notices share one channel. Each process rejoins its group twice a minute, unless it is dead.
    _config = {"hosts": [_redis], "capacity": 2000, "group_expiry": 120}
    _layer = {"BACKEND": "channels_redis.core.RedisChannelLayer", "CONFIG": _config}
CHANNEL_LAYERS = {"default": _layer}

_files: dict[str, Any] = {
    "BACKEND": "django.core.files.storage.FileSystemStorage",
    "OPTIONS": {"location": HOME / "files"},
}
if env.str("S3_BUCKET", ""):
    require_team_extra("storages", "S3_BUCKET")
    _s3 = {"bucket_name": env.str("S3_BUCKET"), "endpoint_url": env.str("S3_ENDPOINT_URL", "") or None}
    _files = {
        "BACKEND": "webapp.storage.s3.S3Storage",
        "OPTIONS": _s3 | {"signature_version": "s3v4", "querystring_expire": 24 * 3600, "max_memory_size": 2**24},
    }
else:
    (HOME / "files").mkdir(mode=0o700, exist_ok=True)
STORAGES = {"default": _files, "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"}}

ENGINE_URLS: list[str] = env.list("ENGINE_URLS", default=[])
ENGINE_SECRET: str = env.str("ENGINE_SECRET", "") or hashlib.sha256(f"engine:{SECRET_KEY}".encode()).hexdigest()
ENGINE_MEMORY_GB: float = env.float("ENGINE_MEMORY_GB", 0)
METRICS_TOKEN: str = env.str("METRICS_TOKEN", "")

OIDC_ISSUER: str = env.str("OIDC_ISSUER", "").rstrip("/")
OIDC_CLIENT_ID: str = env.str("OIDC_CLIENT_ID", "")
OIDC_CLIENT_SECRET: str = env.str("OIDC_CLIENT_SECRET", "")
OIDC_OPEN_SIGNUP: bool = env.bool("OIDC_OPEN_SIGNUP", False)
if OIDC_ISSUER:
    require_team_extra("authlib", "OIDC_ISSUER")

# Limits

MAX_UPLOAD_BYTES: int = env.int("MAX_UPLOAD_MB", 2048) * 2**20
LOG_RETENTION_DAYS: int = env.int("LOG_RETENTION_DAYS", 365)
MAX_STORED_BYTES: int = env.int("MAX_STORED_MB", 2048) * 2**20  # of one user's stored completions
DATA_UPLOAD_MAX_MEMORY_SIZE = 10 * 2**20

# The application

WHETSTONE_APPS = [
    "webapp.accounts",
    "webapp.jobs",
    "webapp.generation",  # before `datasets`, whose command it extends
    "webapp.datasets",
    "webapp.catalog",
    "webapp.rubrics",
    "webapp.documents",
    "webapp.chat",
    "webapp.api",
    "webapp.lab",
    "webapp.tuning",
    "webapp.arena",
    "webapp.evals",
    "webapp.deployments",
    "annotate",
]
INSTALLED_APPS = [
    "webapp.runtime",
    "webapp.replies",
    "webapp.serving",
    "webapp.site",
    *WHETSTONE_APPS,
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "webapp.http.middleware.ResponsePolicy",
    "webapp.accounts.access.AccessMiddleware",
    "webapp.accounts.idempotency.IdempotencyMiddleware",
]
ASGI_APPLICATION = "webapp.asgi.application"
ROOT_URLCONF = "webapp.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
            "builtins": [
                "django.templatetags.static",
                "django.contrib.humanize.templatetags.humanize",
                "webapp.http.templatetags.pages",
            ],
        },
    }
]
FORM_RENDERER = "webapp.http.forms.FormRenderer"
NINJA_PAGINATION_CLASS = "webapp.api.routing.Paging"
STATIC_URL = "/static/"
STATICFILES_DIRS = [ASSETS / "static"]

AUTH_USER_MODEL = "accounts.User"
LOGIN_URL = "accounts:sign_in"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
USE_I18N = False
TIME_ZONE = env.str("TIME_ZONE", "UTC")

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": env.str("LOG_LEVEL", "WARNING")},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        "django.security.DisallowedHost": {"level": "CRITICAL"},  # The page that it answers with says what to do.
    },
}
