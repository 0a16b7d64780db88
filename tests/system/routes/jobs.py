ROUTES = {
    "admin": "jobs:list jobs:detail jobs:cancel jobs:resume",
}
API = {
    "admin": "list_jobs get_job list_job_log list_job_metrics cancel_job resume_job",
}
