from django.urls import path

from webapp.chat.consumers import ChatConsumer
from webapp.chat.views import attachments, listing, page, transfer

app_name = "chat"
urlpatterns = [
    path("chat/", page.show_new_chat, name="new"),
    path("chat/picker/", page.show_picker, name="picker"),
    path("chat/settings/", page.edit_settings, name="first_settings"),
    path("chat/attachments/", attachments.upload_attachment, name="attach"),
    path("chat/list/", listing.list_conversations, name="list"),
    path("chat/transfer/", transfer.show_transfer_page, name="transfer"),
    path("chat/export.json", transfer.export_all, name="export_all"),
    path("chat/<int:pk>/", page.show_conversation, name="conversation"),
    path("chat/<int:pk>/settings/", page.edit_settings, name="settings"),
    path("chat/<int:pk>/rename/", listing.rename, name="rename"),
    path("chat/<int:pk>/pin/", listing.pin, name="pin"),
    path("chat/<int:pk>/delete/", listing.delete, name="delete"),
    path("chat/<int:pk>/export.json", transfer.export, {"suffix": "json"}, name="export_json"),
    path("chat/<int:pk>/export.md", transfer.export, {"suffix": "md"}, name="export_markdown"),
]
websocket_urlpatterns = [path("chat/socket/", ChatConsumer.as_asgi())]
