from django.urls import path

from webapp.api import anthropic, entry, responses, stored_pages, views

app_name = "api"
urlpatterns = [
    path("v1/models", views.models, name="models"),
    path("v1/models/<path:name>", views.model, name="model"),
    path("v1/chat/completions", entry.chat_completions, name="chat_completions"),
    path("v1/completions", views.completions, name="completions"),
    path("v1/responses", responses.create_response, name="responses"),
    path("v1/messages", anthropic.create_message, name="messages"),
    path("v1/messages/count_tokens", anthropic.count_tokens, name="count_tokens"),
    path("v1/embeddings", views.embeddings, name="embeddings"),
    path("v1/<path:rest>", entry.operation, name="v1"),
    path("api/openapi.json", entry.openapi, name="openapi"),
    path("api/<path:rest>", entry.operation, name="api"),
    path("datasets/completions/", stored_pages.browse, name="stored"),
]
