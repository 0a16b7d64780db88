from webapp.datasets.models import Version
from webapp.rubrics.models import AgreementReport, Rubric

ROUTES = {
    "admin": """rubrics:list rubrics:new rubrics:try rubrics:import rubrics:fit rubrics:detail rubrics:edit
        rubrics:export rubrics:agreement rubrics:delete rubrics:report rubrics:correct""",
}
API = {
    "admin": """list_rubrics import_rubric fit_rubric measure_rubric_agreement get_rubric_report correct_rubric_judgment
        get_rubric export_rubric score_by_rubric delete_rubric""",
}


def parameters(users):
    rubric = Rubric.objects.create(name="house-rules")
    version = rubric.versions.create(number=1, definition={"criteria": [{"name": "short", "max_words": 40}]})
    dataset = Version.objects.create(name="rubric-rankings", number=1, kind="rankings")
    report = AgreementReport.objects.create(version=version, dataset=dataset, summary={"criteria": []}, pairs=[])
    routes = {f"rubrics:{name}": {"pk": rubric.pk} for name in ("detail", "edit", "export", "agreement", "delete")}
    return routes | {f"rubrics:{name}": {"pk": report.pk} for name in ("report", "correct")}
