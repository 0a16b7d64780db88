ROUTES = {
    "annotator": "annotate:queues annotate:work annotate:take annotate:previous annotate:stop",
    "assignee": "annotate:again annotate:answer annotate:skip annotate:draft",
    "admin": """annotate:projects annotate:create annotate:project annotate:add annotate:settings annotate:freeze
        annotate:answers annotate:delete annotate:discard_waiting annotate:review annotate:tasks
        annotate:task annotate:judge annotate:improve annotate:next_round""",
}
API = {
    "annotator": "lease_tasks answer_task skip_task",
    "admin": """list_projects create_project start_next_round get_project change_project delete_project add_tasks
        list_tasks settle_task drop_task reopen_task list_results freeze_project judge_project""",
}
