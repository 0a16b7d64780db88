ROUTES = {
    "admin": """evals:table evals:pair evals:new evals:suite evals:runs evals:run evals:export evals:repeat
        evals:delete evals:test_set""",
}
