"""Choosing among drafts of one reply: by a person, or by a reward."""

from inference.errors import NotFound, Refused
from inference.messages import make_assistant_message
from inference.passages import with_passages
from training.records import Record
from webapp.chat import actions
from webapp.chat.best_of import DraftReward
from webapp.chat.generation_requests import ChatRequest
from webapp.chat.models import Conversation, Message
from webapp.replies.database import run_in_database_thread
from webapp.replies.rows import Status
from webapp.replies.writing import LiveReply

FINISHED_STATUSES = (Status.DONE, Status.LENGTH)


def select_draft(conversation: Conversation, draft: Message) -> None:
    """Make draft the active reply. The other drafts remain as branches, and unfinished ones are stopped."""
    drafts = draft.get_drafts()
    if drafts.filter(pk=conversation.leaf or 0).exists():
        actions.select_leaf(conversation, draft.pk)
    drafts.update(comparing=False)
    drafts.filter(status=Status.WRITING).exclude(pk=draft.pk).update(stop_requested=True)


async def select_best_draft(request: ChatRequest, judge: DraftReward, drafts: list[LiveReply]) -> None:
    """Score the finished drafts with `judge` and select the best. On failure the user chooses."""
    for draft in drafts:
        await draft.saved.wait()
    drafts = [
        draft for draft in drafts if draft.ending and draft.ending["status"] in FINISHED_STATUSES and draft.text.strip()
    ]
    if not drafts:
        return
    saved_draft = await run_in_database_thread(Message.objects.filter(pk=drafts[0].pk).first)
    record = Record(with_passages(request.context, saved_draft.get_passages() if saved_draft else []))
    cases = [(record, make_assistant_message(draft.text, draft.reasoning)) for draft in drafts]
    try:
        scores = await judge.score(cases)
    except Refused as error:
        rows = Message.objects.filter(pk=drafts[0].pk)
        problem = f"{judge.name} could not score the drafts. {error}"
        await run_in_database_thread(lambda: rows.update(error=problem))
    else:
        await run_in_database_thread(
            _save_scores, request, {draft.pk: score for draft, score in zip(drafts, scores, strict=True)}
        )


def _save_scores(request: ChatRequest, scores: dict[int, float]) -> None:
    try:
        with actions.lock_conversation(request.user, request.conversation.pk) as conversation:
            for pk, score in scores.items():
                Message.objects.filter(pk=pk).update(score=score)
            best = actions.get_message(conversation, max(scores, key=scores.__getitem__))
            if best.comparing:
                select_draft(conversation, best)
    except NotFound:
        return
