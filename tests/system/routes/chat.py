ROUTES = {
    "user": "chat:new chat:attach chat:picker chat:first_settings chat:list chat:transfer chat:export_all",
    "owner": """chat:conversation chat:settings chat:rename chat:pin chat:delete chat:export_json
        chat:export_markdown""",
}
