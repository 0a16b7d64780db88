import random
from dataclasses import replace
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from annotate import actions, intake, metrics, results, work
from annotate.models import Assignment, Task
from inference.errors import NotFound
from tests.support.annotation import (
    add_records,
    assert_totals_match_the_rows,
    create_annotators,
    get_displayed_texts,
    make_project,
    make_question,
    parse_ranks,
    submit_ranking,
)
from training.records import Record, Response
from webapp.datasets import judgments, versions

pytestmark = pytest.mark.django_db
FORWARD, BACKWARD = "alpha > bravo", "bravo > alpha"


def expire_leases(annotator):
    Assignment.objects.filter(annotator=annotator).update(expires=timezone.now() - timedelta(seconds=1))


def list_states(project):
    return list(project.tasks.order_by("pk").values_list("state", flat=True))


def get_leases(project, annotator):
    return work.lease_tasks(project.pk, annotator).leases


def test_two_people_never_get_the_same_slot_and_asking_again_takes_no_more():
    project, (annotator_a, annotator_b, annotator_c) = make_project(3), create_annotators(3)
    tasks = [
        [lease.task_id for lease in get_leases(project, annotator)]
        for annotator in (annotator_a, annotator_b, annotator_c, annotator_a)
    ]
    assert [len(task_ids) for task_ids in tasks] == [2, 1, 0, 2]
    assert tasks[0] == tasks[3]
    assert not set(tasks[0]) & set(tasks[1])


def test_the_order_shown_is_shuffled():
    project = make_project(2, size=9, overlap=9)
    assert (
        len({tuple(lease.order) for annotator in create_annotators(5) for lease in get_leases(project, annotator)}) > 5
    )


def test_an_abandoned_lease_returns_and_a_late_answer_is_kept_without_a_vote():
    project, (slow, quick) = make_project(1, size=2), create_annotators(2)
    [lease] = get_leases(project, slow)
    assert get_leases(project, quick) == []
    expire_leases(slow)
    submit_ranking(project, quick, FORWARD)
    assert submit_ranking(project, slow, BACKWARD, lease).status == "late"
    [(task, assignments)] = results.iter_answered_tasks(project)
    record = results.build_ranking_record(task, assignments)
    assert [record.responses[winner].text for winner, _ in record.pairs()] == ["alpha"]
    assert sorted(raw["role"] for raw in record.meta["rankings"]) == ["annotator", "late"]


def test_an_answer_after_the_lease_counts_while_the_slot_is_free():
    project, [annotator] = make_project(1, size=2), create_annotators(1)
    [lease] = get_leases(project, annotator)
    work.release_user_leases(project.pk, annotator)
    assert submit_ranking(project, annotator, FORWARD, lease).status == "answered"
    assert list_states(project) == ["done"]


def test_a_task_that_was_handed_back_comes_again_with_its_draft_and_order():
    project, [annotator] = make_project(1, overlap=2), create_annotators(1)
    [lease] = get_leases(project, annotator)
    work.save_draft(project, annotator, lease.pk, '{"tiers": [[2]]}')
    work.release_user_leases(project.pk, annotator)
    [again] = get_leases(project, annotator)
    assert (again.pk, again.order, again.draft) == (lease.pk, lease.order, '{"tiers": [[2]]}')
    assert list(results.iter_answered_tasks(project)) == []


def test_a_draft_renews_the_lease():
    project, (annotator_a, annotator_b) = make_project(1), create_annotators(2)
    [lease] = get_leases(project, annotator_a)
    expire_leases(annotator_a)
    work.save_draft(project, annotator_a, lease.pk, "{}")
    assert get_leases(project, annotator_b) == []


def test_a_double_submit_saves_once_and_an_amendment_keeps_the_earlier_answer():
    project, [annotator] = make_project(1, size=2), create_annotators(1)
    first = submit_ranking(project, annotator, FORWARD)
    assert submit_ranking(project, annotator, FORWARD, first).earlier == []
    amended = submit_ranking(project, annotator, BACKWARD, work.find_previous_assignment(project.pk, annotator, None))
    assert [old["ranks"] for old in amended.earlier] == [first.answer["ranks"]]
    assert list(judgments.count_outcomes()) == [([("model-alpha", 1), ("model-bravo", 0)], 1)]
    submit_ranking(project, annotator, None, first, all_bad=True)
    assert list(judgments.count_outcomes()) == []
    assert_totals_match_the_rows(project)
    assert project.tally["answers"] == 1


def test_a_skipped_task_goes_to_others_and_after_three_skips_to_review():
    project = make_project(1)
    for annotator in create_annotators(3):
        assert work.skip_task(project.pk, annotator, get_leases(project, annotator)[0].pk).leases == []
    assert list_states(project) == ["review"]


def test_disagreements_and_flags_go_to_review_and_an_admin_settles_them(users):
    project, (annotator_a, annotator_b) = make_project(3, size=2, overlap=2), create_annotators(2)
    for order, more in (FORWARD, {}), (BACKWARD, {}), (FORWARD, {"flagged": [0]}):
        submit_ranking(project, annotator_a, FORWARD)
        submit_ranking(project, annotator_b, order, **more)
    assert list_states(project) == ["done", "review", "review"]
    task = project.tasks.order_by("pk")[1]
    actions.resolve_task(project.pk, task.pk, users.admin, "settled", {"ranks": parse_ranks(task.texts, BACKWARD)})
    task.refresh_from_db()
    record = results.build_ranking_record(task, list(task.assignments.all()), min_margin=2)
    assert [record.responses[winner].text for winner, _ in record.pairs()] == ["bravo"]
    assert len(record.meta["rankings"]) == 3
    actions.resolve_task(project.pk, task.pk, users.admin, "open")
    assert list_states(project) == ["done", "review", "review"]


def test_adaptive_overlap_sends_only_the_disputed_task_to_a_third_person():
    project, (annotator_a, annotator_b, annotator_c) = (
        make_project(2, size=2, overlap=3, adaptive=True),
        create_annotators(3),
    )
    for order in FORWARD, BACKWARD:
        submit_ranking(project, annotator_a, FORWARD)
        disputed = submit_ranking(project, annotator_b, order).task_id
    assert [lease.task_id for lease in get_leases(project, annotator_c)] == [disputed]
    assert get_leases(project, annotator_a) == []
    submit_ranking(project, annotator_c, FORWARD)
    assert list_states(project) == ["done", "done"]


def test_gold_is_mixed_in_once_for_each_person_and_measures_them():
    project, (good, poor) = make_project(2, size=2, overlap=2, gold_percent=100), create_annotators(2)
    gold = Record([{"role": "user", "content": "Gold"}], [Response("bravo", rank=1), Response("alpha")])
    add_records(project, [gold], intake.GOLD)
    for annotator, order in (good, FORWARD), (poor, BACKWARD):
        assert [submit_ranking(project, annotator, order).task.state == "gold" for _ in range(3)] == [
            True,
            False,
            False,
        ]
        assert get_leases(project, annotator) == []
    project.refresh_from_db()
    assert {annotator.id: annotator.gold.value for annotator in metrics.list_annotator_stats(project.tally)} == {
        good.pk: 1,
        poor.pk: 0,
    }
    assert (metrics.ProjectProgress.from_totals(project.tally).total, metrics.estimate_tau_x(project.tally).value) == (
        2,
        -1,
    )


def test_position_and_length_bias_show():
    project, (hasty, wordy) = make_project(12, size=3, overlap=2), create_annotators(2)
    for _ in range(12):
        submit_ranking(project, hasty, " > ".join(get_displayed_texts(get_leases(project, hasty)[0])))
        submit_ranking(project, wordy, "charlie > alpha = bravo")
    project.refresh_from_db()
    first, second = metrics.list_annotator_stats(project.tally)
    assert (first.position.value, second.length.value, first.seconds) == (1, 1, pytest.approx(10, rel=0.06))
    assert first.position.low > 0.5


def test_a_new_overlap_reopens_finished_tasks(run_jobs):
    project, (annotator_a, annotator_b) = make_project(1, size=2), create_annotators(2)
    submit_ranking(project, annotator_a, FORWARD)
    assert get_leases(project, annotator_b) == []
    project.overlap = 2
    actions.save_project(project)
    run_jobs()
    assert (len(get_leases(project, annotator_a)), len(get_leases(project, annotator_b))) == (0, 1)
    assert_totals_match_the_rows(project)


def test_only_members_get_tasks_and_nobody_answers_for_another():
    project, (member, colleague, outsider) = make_project(everyone=False), create_annotators(3)
    project.members.set([member, colleague])
    with pytest.raises(NotFound):
        get_leases(project, outsider)
    with pytest.raises(NotFound):
        submit_ranking(project, colleague, None, get_leases(project, member)[0], all_bad=True)


def test_the_next_task_takes_the_same_queries_far_ahead_of_the_others():
    project, [annotator] = make_project(40, size=2, overlap=2), create_annotators(1)
    counts = []
    for _ in range(30):
        with CaptureQueriesContext(connection) as queries:
            submit_ranking(project, annotator, FORWARD)
        counts.append(len(queries))
    assert len(set(counts[1:])) == 1


@pytest.mark.parametrize("seed", range(6))
def test_any_run_of_actions_keeps_the_totals_and_leaves_no_task_stranded(seed, users):
    rng, team = random.Random(seed), create_annotators(6)
    project = make_project(6, size=2, overlap=3, adaptive=bool(seed % 2), gold_percent=30)
    for _ in range(50):
        annotator = rng.choice(team[:3])
        leases = [*get_leases(project, annotator), *Assignment.objects.filter(annotator=annotator).order_by("pk")]
        lease, roll = rng.choice(leases or [None]), rng.random()
        if lease and roll < 0.5:
            submit_ranking(project, annotator, rng.choice([FORWARD, BACKWARD, "alpha = bravo"]), lease)
        elif lease and roll < 0.6:
            work.skip_task(project.pk, annotator, lease.pk)
        elif lease and roll < 0.7:
            outcome = rng.choice(["gold", "settled", "dropped", "open", "open"])
            actions.resolve_task(project.pk, lease.task_id, users.admin, outcome, {"ranks": [0, 1]})
        else:
            expire_leases(annotator)
    for annotator in team * 3:
        while leases := get_leases(project, annotator):
            submit_ranking(project, annotator, FORWARD, leases[0])
    assert not set(list_states(project)) & {"open", "returned", "held"}
    assert_totals_match_the_rows(project)
    assert Task.objects.count() == 6


def test_a_dropped_task_keeps_its_verdict_and_is_neither_shown_nor_counted(users):
    project, (annotator_a, annotator_b, annotator_c) = make_project(1, size=2, overlap=3), create_annotators(3)
    submit_ranking(project, annotator_a, FORWARD)
    task = submit_ranking(project, annotator_b, BACKWARD).task
    assert get_leases(project, annotator_c)

    def resolve(outcome, answer=None):
        actions.resolve_task(project.pk, task.pk, users.admin, outcome, answer)
        task.refresh_from_db()
        assert_totals_match_the_rows(project)

    resolve("dropped")
    assert (get_leases(project, annotator_c), work.find_previous_assignment(project.pk, annotator_a, None)) == (
        [],
        None,
    )
    assert (metrics.compute_alpha(project.tally), list(judgments.count_outcomes()), project.tally["answers"]) == (
        None,
        [],
        2,
    )
    resolve("open")
    assert (
        metrics.compute_alpha(project.tally)
        and len(list(judgments.count_outcomes())) == 2
        and get_leases(project, annotator_c)
    )
    for state in "settled", "gold":
        resolve(state, {"ranks": [0, 1], "rewrite": "Mine."})
        resolve("dropped"), resolve("dropped"), resolve("open")
        assert (task.state, task.verdict["rewrite"], task.settled_by) == (state, "Mine.", users.admin)


def test_a_draft_comes_back_after_its_task_went_to_somebody_else(signed_in):
    project, (slow, quick) = make_project(1, size=2), create_annotators(2)
    [lease] = get_leases(project, slow)
    work.save_draft(project, slow, lease.pk, '{"rewrite": "Half"}')
    expire_leases(slow)
    submit_ranking(project, quick, FORWARD)

    def fetch_cards():
        return signed_in(slow).post(f"/annotate/{project.pk}/next/", {}, "application/json").json()["cards"]

    assert [(card["draft"], card["lapsed"]) for card in fetch_cards()] == [('{"rewrite": "Half"}', True)]
    work.skip_task(project.pk, slow, lease.pk)
    assert (fetch_cards(), list_states(project)) == ([], ["done"])


def test_a_task_that_everybody_skipped_goes_to_review():
    project, (annotator_a, annotator_b, _) = make_project(1, everyone=False), create_annotators(3)
    project.members.set([annotator_a, annotator_b])
    for annotator, state in (annotator_a, "returned"), (annotator_b, "review"):
        work.skip_task(project.pk, annotator, get_leases(project, annotator)[0].pk)
        assert list_states(project) == [state]


def test_a_skipped_task_goes_to_review_when_the_last_who_could_take_it_leaves(run_jobs):
    project, (staying, leaving) = make_project(1, everyone=False), create_annotators(2)
    actions.save_project(project, [staying, leaving])
    work.skip_task(project.pk, staying, get_leases(project, staying)[0].pk)
    actions.save_project(project, [staying])
    run_jobs()
    assert list_states(project) == ["review"]


def test_a_flagged_task_stays_in_review_when_the_overlap_rises(run_jobs):
    project, [annotator] = make_project(1, size=2), create_annotators(1)
    submit_ranking(project, annotator, FORWARD, flagged=[0])
    project.overlap = 2
    actions.save_project(project)
    run_jobs()
    assert list_states(project) == ["review"]


def test_a_removed_member_and_an_archived_project_give_their_tasks_back():
    project, (leaving, staying) = make_project(1, everyone=False), create_annotators(2)
    actions.save_project(project, [leaving, staying])
    assert get_leases(project, leaving) and not get_leases(project, staying)
    actions.save_project(project, [staying])
    assert get_leases(project, staying)
    project.archived = True
    actions.save_project(project)
    assert (get_leases(project, staying), list_states(project)) == ([], ["returned"])


def test_known_answers_make_existing_tasks_gold_and_are_not_frozen_as_peoples(users):
    project = make_project(2, size=2, gold_percent=0)
    gold_records = [
        replace(r, responses=[replace(x, rank=n) for n, x in enumerate(r.responses)]) for r in [make_question(2, 2)]
    ]
    report = add_records(project, gold_records, intake.GOLD)
    assert (report.tasks, report.made_gold, report.duplicates, list_states(project)) == (0, 1, 0, ["open", "gold"])
    assert add_records(project, gold_records, intake.GOLD).duplicates == 1
    submit_ranking(project, users.annotator, FORWARD)
    assert_totals_match_the_rows(project)
    assert [record.prompt for record in versions.read(actions.freeze_rankings(project))] == ["Question 1"]
