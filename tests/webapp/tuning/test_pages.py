import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.tuning import make_unpaired_labels
from training import verdict
from training.config.descriptions import TRAIN_METHODS
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.jobs.models import Job, Metric
from webapp.tuning import actions, curves
from webapp.tuning.options import TrainJob


@pytest.fixture
def admin(tuning_site, signed_in, users):
    return signed_in(users.admin)


def make_form_data(dataset="answers", **more):
    return {"model": "tiny", "datasets": [versions.find(dataset).pk], "name": "new", **more}


@pytest.mark.parametrize(
    "path", ["", "overlay/?run=x", "score/", "label/?dataset=x", *(f"new/{m}/?dataset=1" for m in TRAIN_METHODS)]
)
def test_pages_are_for_admins(admin, signed_in, users, path):
    assert admin.get(f"/tuning/{path}").status_code == 200
    assert signed_in(users.annotator).get(f"/tuning/{path}").status_code == 403


def test_the_form_and_the_command_ask_for_the_same_run(admin, submit):
    response = admin.post("/tuning/new/dpo/", make_form_data("ranked", epochs=1, held_out=0.25))
    by_form, by_command = Job.objects.get(), Job.objects.get(pk=submit("dpo", "ranked", "other")["job"])
    assert response.url == by_form.get_absolute_url()
    assert by_form.params == by_command.params | {"name": "new"}


def test_a_refusal_keeps_what_was_typed(admin):
    page = admin.post("/tuning/new/sft/", make_form_data(name="tiny", epochs="7.5")).text
    assert "already a model called tiny" in page and 'value="7.5"' in page


def test_the_estimate_follows_the_form(admin):
    def estimate(**more):
        return admin.get("/tuning/new/sft/estimate/", make_form_data(name="", held_out=0, batch_size=8, **more))

    assert estimate().context["plan"].steps == 6 and "2 CPU cores, float32" in estimate().text
    assert estimate(epochs=30).context["plan"].seconds == pytest.approx(10 * estimate().context["plan"].seconds)
    assert "Check “Epochs”" in estimate(epochs=-1).text
    assert "Choose a dataset" in admin.get("/tuning/new/sft/estimate/").text


def test_a_run_is_shown_overlaid_and_cloned(admin, trained):
    first, second = (trained("dpo", "ranked", name, "--beta", beta).job for name, beta in (("one", 0.3), ("two", 0.1)))
    page = admin.get(first.get_absolute_url()).text
    assert all(text in page for text in ("Reward margin", "Accuracy", "Before</h3>", "50.0% →", "<svg"))
    page = admin.get("/tuning/overlay/", {"run": [first.pk, second.pk]}).text
    assert f"one ({first.pk})" in page and f"two ({second.pk})" in page
    form = admin.get("/tuning/new/dpo/", {"clone": first.pk}).context["form"]
    admin.post("/tuning/new/dpo/", {field.name: field.value() for field in form if field.value() is not None})
    assert Job.objects.latest("pk").params == first.params | {"name": "one-2"}
    Job.objects.filter(pk=first.pk).update(
        result={"comparison": verdict.compare({"loss": [1.0] * 8}, {"loss": [2.0] * 8})}
    )
    assert admin.get("/tuning/").text.count(">Worse: higher loss<") == 1


def test_the_list_takes_as_many_queries_for_many_runs(admin, submit):
    counts = []
    for names in "a", "bcd":
        for name in names:
            submit("sft", "answers", name)
        with CaptureQueriesContext(connection) as queries:
            admin.get("/tuning/")
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_a_long_run_is_thinned_to_its_chart(submit):
    job = Job.objects.get(pk=submit("sft", "answers", "new")["job"])
    Metric.objects.bulk_create(Metric(job=job, step=step, values={"loss": 1 / step}) for step in range(1, 2000))
    steps = [step for step, _ in curves.read_steps(job)]
    assert (steps[0], steps[-1]) == (1, 1999) and 200 < len(steps) <= curves.MAX_STEPS + 2


def test_a_clone_keeps_its_archived_base_and_its_chain(admin, submit):
    first = submit("sft", "answers", "new", "--then-dpo", "ranked", "--then-evaluate")
    catalog.register("another", "causal", location="/nowhere")
    LanguageModel.objects.filter(name="tiny").update(archived=True)
    path = f"/tuning/new/sft/?clone={first['job']}"
    form = admin.get(path).context["form"]
    admin.post(path, {field.name: field.value() for field in form if field.value() is not None})
    sft, dpo, suite = Job.objects.order_by("pk")[3:]
    assert (sft.params["model"], dpo.params["model"], suite.params["suite"]) == ("tiny", "new-2", "held-out")

    LanguageModel.objects.filter(name="tiny").delete()
    assert '<option value="" selected>Choose one: tiny is not in the catalog' in admin.get(path).text


def test_a_clone_keeps_its_archived_judge_and_no_namesake_stands_in(admin, submit, tiny_model):
    catalog.register("critic", "causal", location=str(tiny_model))
    path = f"/tuning/new/grpo/?clone={submit('grpo', 'prompts', 'new', '--judge', 'critic')['job']}"
    LanguageModel.objects.filter(name="critic").update(archived=True)
    admin.post(path, {field.name: field.value() for field in admin.get(path).context["form"] if field.value()})
    first, clone = Job.objects.order_by("pk")
    assert clone.params == first.params | {"name": "new-2"}

    LanguageModel.objects.filter(name="critic").delete()
    catalog.register("critic", "causal", location=str(tiny_model))
    assert '<option value="" selected>Choose one: critic is not in the catalog' in admin.get(path).text


def test_the_form_offers_every_kind_of_reward(admin):
    for value, expected in ("checker json", ("Checker", "json")), ("judge tiny", ("Judge", "tiny")):
        admin.post("/tuning/new/grpo/", make_form_data("prompts", guide=value, name=expected[0]))
        job = Job.objects.latest("pk")
        assert actions.describe_guide(job.get_options(TrainJob)) == expected
        assert admin.get("/tuning/new/grpo/", {"clone": job.pk}).context["form"]["guide"].value() == value


def test_a_form_offers_only_choices_that_can_be_carried_out(admin):
    versions.freeze("thumbs", make_unpaired_labels(6))
    catalog.register("counts", "ngram", location="counts", published=True)

    def get_form(path):
        return admin.get(f"/tuning/{path}/").context["form"]

    assert [str(version) for version in get_form("new/dpo").fields["datasets"].queryset] == ["ranked@1"]
    assert [str(version) for version in get_form("improve").fields["dataset"].queryset] == ["ranked@1"]
    assert dict(get_form("new/grpo").fields["guide"].choices)["Judges"] == [("judge tiny", "tiny")]
    assert get_form("new/mlm")["from_scratch"].value() == "small"  # There is no encoder to go on from.
    assert not get_form("new/pretrain")["from_scratch"].value()
