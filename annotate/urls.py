from django.urls import path

from annotate.views import disagreements, projects, tasks, work

app_name = "annotate"
urlpatterns = [
    path("annotate/", work.list_queues, name="queues"),
    path("annotate/<int:project_id>/", work.show_workspace, name="work"),
    path("annotate/<int:project_id>/next/", work.lease_tasks, name="take"),
    path("annotate/<int:project_id>/previous/", work.get_previous_card, name="previous"),
    path("annotate/<int:project_id>/stop/", work.stop_session, name="stop"),
    path("annotate/<int:project_id>/<int:assignment_id>/", work.reopen_assignment, name="again"),
    path("annotate/<int:project_id>/<int:assignment_id>/answer/", work.submit_answer, name="answer"),
    path("annotate/<int:project_id>/<int:assignment_id>/skip/", work.skip_task, name="skip"),
    path("annotate/<int:project_id>/<int:assignment_id>/draft/", work.save_draft, name="draft"),
    path("projects/", projects.list_projects, name="projects"),
    path("projects/new/", projects.create_project, name="create"),
    path("projects/<int:project_id>/", projects.show_dashboard, name="project"),
    path("projects/<int:project_id>/add/", projects.add_tasks, name="add"),
    path("projects/<int:project_id>/settings/", projects.edit_settings, name="settings"),
    path("projects/<int:project_id>/freeze/", projects.freeze_project, name="freeze"),
    path("projects/<int:project_id>/judge/", projects.judge_project, name="judge"),
    path("projects/<int:project_id>/improve/", projects.start_improve, name="improve"),
    path("projects/disagreements/<int:pk>/", disagreements.rank_disagreements, name="rank_disagreements"),
    path("projects/next-round/<int:pk>/", projects.start_next_round, name="next_round"),
    path("projects/<int:project_id>/answers/", projects.download_answers, name="answers"),
    path("projects/<int:project_id>/delete/", projects.delete_project, name="delete"),
    path("projects/<int:project_id>/discard-waiting/", projects.discard_waiting, name="discard_waiting"),
    path("projects/<int:project_id>/review/", tasks.open_next_review, name="review"),
    path("projects/<int:project_id>/tasks/", tasks.list_tasks, name="tasks"),
    path("projects/<int:project_id>/tasks/<int:task_id>/", tasks.show_task, name="task"),
]
