ROUTES = {
    "admin": """tuning:list tuning:improve tuning:improve_estimate tuning:overlay tuning:score tuning:label
        tuning:new tuning:estimate""",
}
