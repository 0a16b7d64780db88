from django.apps import AppConfig

from webapp.http import pages
from webapp.jobs import kinds
from webapp.runtime import sweeper


class ChatConfig(AppConfig):
    name = "webapp.chat"

    def ready(self) -> None:
        from webapp.accounts import personal

        pages.add_step(
            "Chat",
            "See how the model answers today. Answers that people rate can be shared for annotation.",
            "chat:new",
            "webapp.chat.views.page.describe_chat_count",
            order=20,
        )
        personal.register("chats", export="webapp.chat.personal.export", erase="webapp.chat.personal.erase")
        kinds.register(
            "import_chats",
            "webapp.chat.transfer.importing.run",
            options="webapp.chat.transfer.options.ChatImportJob",
            label="Importing chats",
        )
        sweeper.register("webapp.replies.rows.mark_interrupted", every=2)
        sweeper.register("webapp.chat.attachments.delete_unsent_attachments", every=3600)
