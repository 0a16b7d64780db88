ROUTES = {
    "admin": """datasets:list datasets:import datasets:preview datasets:feedback datasets:review datasets:version
        datasets:records datasets:skipped datasets:card datasets:download datasets:delete
        datasets:curate datasets:edit datasets:left_out""",
}


def parameters(users):
    return {"datasets:edit": {"number": 1}}
