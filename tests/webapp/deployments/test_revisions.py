"""Creating, changing and rolling back deployments, behind the gate."""

import pytest
from django.core.management import CommandError

from inference.errors import Refused
from tests.support.fixtures import JSON
from webapp.catalog import actions as catalog
from webapp.catalog.models import Deployment, Revision
from webapp.deployments import actions
from webapp.deployments.options import DeploymentChanges
from webapp.jobs.models import Job
from webapp.serving import routing


@pytest.fixture
def run(deployment_command, mock_models):
    deployment_command("create", "--model", "hosted")
    return deployment_command


def get_state(description):
    return tuple(description[name] for name in ("revision", "candidate", "traffic", "shadow"))


def test_a_candidate_gets_shadow_traffic_then_a_share_then_all_and_rollback_retraces_it(run):
    assert get_state(run("update", "--system-prompt", "Be brief.")) == (2, None, 0, False)
    assert get_state(run("update", "--model", "small", "--fallback", "hosted", "--shadow")) == (2, 3, 0, True)
    assert get_state(run("update", "--traffic", 0.1)) == (2, 3, 0.1, False)
    assert get_state(run("rollback")) == (2, None, 0, False)
    assert get_state(run("update", "--revision", 3, "--traffic", 1)) == (3, None, 0, False)
    assert routing.resolve("support").spec.fallback.model.system_prompt == "Be brief."
    assert get_state(run("update", "--model", "small")) == (3, None, 0, False)
    assert [run("rollback")["revision"] for _ in range(2)] == [2, 1]
    with pytest.raises(CommandError, match="no earlier revision"):
        run("rollback")
    assert run("rollback", "--revision", 3)["model"] == "small"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "missing"], "no model called"),
        (["--model", "support"], "is a deployment"),
        (["--fallback", "hosted"], "another model"),
        (["--traffic", 0.5], "no candidate"),
        (["--traffic", 10], "Invalid --traffic"),
        (["--min-accuracy", 0.9], "needs --fallback"),
        (["--min-accuracy", 0.9, "--fallback", "small"], "needs --test-set"),
        (["--test-set", "missing"], "no dataset"),
        (["--tools", "[{}]"], "tool definitions"),
        (["--revision", 9], "no revision 9"),
    ],
)
def test_a_bad_change_changes_nothing(run, options, message):
    before = run("show")
    with pytest.raises(CommandError, match=message):
        run("update", "--margin", 0.5, *options)
    assert run("show") == before


def test_names_are_shared_with_models_and_a_serving_model_stays(run, mock_models, command):
    with pytest.raises(CommandError, match="already a model"):
        command("deployment", "create", "small", "--model", "hosted")
    with pytest.raises(Refused, match="already a deployment"):
        catalog.register("support", "endpoint")
    run("update", "--model", "small")
    for remove in catalog.delete, catalog.archive:
        with pytest.raises(Refused, match="deployment support uses it"):
            remove(mock_models.small)
    catalog.delete(mock_models.hosted)
    assert run("show")["revisions"][0]["model"] == "hosted"
    with pytest.raises(CommandError, match="hosted has been deleted"):
        run("rollback", "--revision", 1)


def test_promotion_is_a_revision_of_the_default_deployment(mock_models, command, users):
    for model in mock_models.hosted, mock_models.small:
        catalog.make_default(model)
    assert (routing.get_default_name(users.user), routing.resolve("default", users.user).reference) == (
        "small",
        "default@2",
    )
    catalog.roll_back(mock_models.small)
    assert routing.resolve("default", users.user).model == mock_models.hosted
    command("deployment", "update", "default", "--system-prompt", "Be kind.")
    assert routing.get_default_name(users.user) == "default"
    command("model", "default", "small")
    assert command("deployment", "rollback", "default")["model"] == catalog.get_default_model().name == "hosted"


def test_the_gate_refuses_a_worse_model_or_prompt_unless_forced(run, tickets, mock_models):
    answer_correctly = mock_models.hosted.script.text
    mock_models.small.script.text = "cards"
    mock_models.hosted.script.text = lambda body: "loans" if len(body["messages"]) > 1 else answer_correctly(body)
    run("update", "--test-set", "tickets")
    for options in ["--model", "small", "--traffic", 0.1], ["--system-prompt", "Say loans."]:
        with pytest.raises(CommandError, match=r"is refused.*50\.0%.*--force"):
            run("update", *options)
    assert get_state(run("show")) == (1, None, 0, False)
    run("update", "--revision", 2, "--shadow", "--force")
    forced = run("update", "--traffic", 1)
    assert (forced["model"], forced["revisions"][1]["gate"]["forced"]) == ("small", True)


def test_a_revision_is_tested_once_and_an_error_fallback_needs_no_test(run, tickets):
    run("update", "--test-set", "tickets", "--model", "small", "--shadow")
    for options in ["--traffic", 0.5], ["--traffic", 1], ["--fallback", "hosted"]:
        description = run("update", *options)
    assert (description["model"], description["fallback"], Job.objects.count()) == ("small", "hosted", 1)


def test_the_fallback_cannot_pass_the_gate_for_a_broken_model(run, tickets, mock_models):
    mock_models.small.script.status = 400
    with pytest.raises(CommandError, match="The mock refuses"):
        run("update", "--test-set", "tickets", "--model", "small", "--fallback", "hosted")


def test_a_test_that_ends_after_another_change_gives_no_traffic(run, tickets, run_jobs):
    deployment = Deployment.objects.get()
    actions.update_deployment(deployment, DeploymentChanges(model="small", test_set="tickets"))
    actions.update_deployment(deployment, DeploymentChanges(system_prompt="Urgent.", force=True))
    [job] = run_jobs()
    assert "was changed while" in job.error
    actions.update_deployment(deployment, DeploymentChanges(model="small"))
    actions.roll_back(deployment)
    assert not run_jobs() and routing.resolve("support").reference == "support@1"


def test_the_threshold_keeps_the_confident_answers_and_the_page_plots_it(run, tickets, mock_models, users, signed_in):
    answer_correctly = mock_models.hosted.script.text  # In the mock, an answer of more words is less probable.
    mock_models.small.script.text = lambda body: (
        answer_correctly(body) if " 3" not in str(body["messages"]) else "no idea"
    )
    options = "--model", "small", "--fallback", "hosted", "--test-set", "tickets"
    calibration = run("update", *options, "--min-accuracy", 0.8)["revisions"][-1]["calibration"]
    assert (calibration["chosen"]["count"], calibration["chosen"]["accuracy"]) == (29, 1)
    page = signed_in(users.admin).get(Deployment.objects.get().get_absolute_url()).text
    assert "72.5% of 40 cases" in page and "Accuracy against the share answered locally" in page
    unreachable = run("update", "--min-accuracy", 0.99)["revisions"][-1]["calibration"]
    assert "hosted answers everything" in unreachable["summary"]


def test_the_pages_make_a_revision_with_its_author_and_diff_and_roll_it_back(mock_models, users, signed_in):
    admin = signed_in(users.admin)
    url = admin.post("/deployments/new/", {"name": "support", "model": "hosted", "system_prompt": "One\nTwo"}).url
    form = {"model": "hosted", "system_prompt": "One\r\n<b>Three</b>", "temperature": 0, "release": "all"}
    admin.post(f"{url}edit/", form)
    page = admin.get(url).text
    assert "<del>Two</del><ins>&lt;b&gt;Three&lt;/b&gt;</ins>" in page and "by admin" in page
    admin.post(f"{url}edit/", form | {"temperature": "", "release": "shadow"})
    assert [revision.sampling for revision in Revision.objects.all()] == [{}, {"temperature": 0}, {}]
    for _ in range(2):
        admin.post(f"{url}roll-back/", {"revision": 1})
    assert (routing.resolve("support").reference, Deployment.objects.get().candidate) == ("support@1", None)


def test_the_api(tickets, users, api, run_jobs):
    admin = api(users.admin)
    assert admin.post("/api/deployments", {"name": "team/a", "model": "hosted"}, JSON).status_code == 201
    pending = admin.patch("/api/deployments/team/a", {"model": "small", "test_set": "tickets"}, JSON).json()
    assert (pending["model"], pending["job"]) == ("hosted", run_jobs()[0].pk)
    assert [item["model"] for item in admin.get("/api/deployments").json()["items"]] == ["small"]
    assert admin.post("/api/deployments/team/a/rollback", content_type=JSON).json()["model"] == "hosted"
    assert admin.patch("/api/deployments/team/a", {"trafic": 1}, JSON).status_code == 400
    assert admin.delete("/api/deployments/team/a").status_code == 204
