"""The shape of a conversation."""

from collections import defaultdict

from webapp.chat.models import Message


class MessageTree:
    """Ids only, from one query."""

    def __init__(self, conversation: int) -> None:
        rows = Message.objects.filter(conversation=conversation).values_list("pk", "parent_id")
        self.parents: dict[int, int | None] = dict(sorted(rows))
        self.children: defaultdict[int | None, list[int]] = defaultdict(list)
        for message, parent in self.parents.items():
            self.children[parent].append(message)

    def get_path(self, message: int | None) -> list[int]:
        """From the first message down to this one."""
        path = []
        while message is not None:
            path.append(message)
            message = self.parents[message]
        return path[::-1]

    def get_siblings(self, message: int) -> list[int]:
        return self.children[self.parents[message]]

    def list_leaves(self, message: int) -> list[int]:
        """Return the last message of each branch through `message`."""
        descendants = {message}
        for other, parent in self.parents.items():
            if parent in descendants:
                descendants.add(other)
        return [descendant for descendant in descendants if not self.children[descendant]]
