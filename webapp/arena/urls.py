from django.urls import path

from webapp.arena.consumers import ArenaConsumer
from webapp.arena.views import arena, leaderboard, matches

app_name = "arena"
urlpatterns = [
    path("arena/", arena.create_battle, name="arena"),
    path("arena/battles/", arena.list_battles, name="battles"),
    path("arena/<int:pk>/", arena.show_battle, name="battle"),
    path("arena/<int:pk>/vote/", arena.submit_vote, name="vote"),
    path("arena/<int:pk>/reveal/", arena.reveal_models, name="reveal"),
    path("arena/<int:pk>/delete/", arena.delete_battle, name="delete"),
    path("arena/matches/<int:pk>/", matches.update_match, name="match"),
    path("leaderboard/", leaderboard.show_leaderboard, name="leaderboard"),
]
websocket_urlpatterns = [path("arena/socket/", ArenaConsumer.as_asgi())]
