"""For the migrations of chats and battles."""

from django.db.models import QuerySet

from inference.messages import split_reasoning


def split_stored_reasoning(replies: QuerySet) -> None:
    """Version 0.1.0 kept a thought between tags in the text. This moves it to its own column."""
    tagged = list(replies.filter(text__contains="<").values_list("pk", flat=True))
    for start in range(0, len(tagged), 200):
        for pk, text in replies.filter(pk__in=tagged[start : start + 200]).values_list("pk", "text"):
            if (message := split_reasoning(text))["content"] != text:
                replies.filter(pk=pk).update(text=message["content"], reasoning=message.get("reasoning_content", ""))
