ROUTES = {
    "user": "lab:home lab:tool",
    "admin": "lab:train lab:check_name lab:study lab:measure lab:arpa",
}
