ROUTES = {
    "public": "healthz",
    "token": "metrics",
    "user": "start",
    "admin": "overview status",
}
