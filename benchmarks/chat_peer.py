"""Open WebUI's side of the chat benchmark, driven as its own page drives it."""

import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from benchmarks.peer_server import run_peer_server
from tests.support.site import find_free_port

# It contacts only the mock, loads no embedding model, and sends four tokens in a frame, as we do at this pace.
SETTINGS = {
    "OFFLINE_MODE": "true",
    "ENABLE_OLLAMA_API": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "RAG_EMBEDDING_ENGINE": "openai",
    "BYPASS_MODEL_ACCESS_CONTROL": "true",
    "ENABLE_BASE_MODELS_CACHE": "true",
    "CHAT_RESPONSE_STREAM_DELTA_CHUNK_SIZE": "4",
    "DATABASE_SQLITE_PRAGMA_BUSY_TIMEOUT": "60000",
    "ENABLE_COMPRESSION_MIDDLEWARE": "false",
    "UVICORN_WS_PER_MESSAGE_DEFLATE": "false",
    "GLOBAL_LOG_LEVEL": "ERROR",
}


@dataclass
class OpenWebUI:
    url: str
    pid: int
    keys: list[str]

    @asynccontextmanager
    async def open_page(self, number: int) -> AsyncIterator[Callable[[int], Awaitable[dict[str, Any]]]]:
        """One person's open page. The frames are Socket.IO's."""
        key = self.keys[number]
        async with (
            aiohttp.ClientSession(self.url, headers={"Authorization": f"Bearer {key}"}) as http,
            http.ws_connect("/ws/socket.io/?EIO=4&transport=websocket") as socket,
        ):
            await socket.receive()
            await socket.send_str("40" + json.dumps({"token": key}))
            session = json.loads((await socket.receive_str())[2:])["sid"]

            async def run_chat(tokens: int) -> dict[str, Any]:
                start_time, first, reply = time.perf_counter(), None, str(uuid.uuid4())
                message = {"role": "user", "content": str(tokens)}
                body = {"model": "mock", "stream": True, "messages": [message], "session_id": session, "id": reply}
                body |= {"parent_id": None, "user_message": message | {"id": str(uuid.uuid4()), "parentId": None}}
                body |= {"params": {"function_calling": "legacy"}}  # so that it prepares no tools
                (await http.post("/api/chat/completions", json=body)).raise_for_status()
                while True:
                    frame = await socket.receive_str(timeout=300)
                    if frame == "2":
                        await socket.send_str("3")
                        continue
                    event = json.loads(frame[2:])[1]
                    kind, data = event["data"]["type"], event["data"].get("data") or {}
                    assert kind != "chat:message:error", data
                    if kind.endswith(":completion"):
                        first = first or time.perf_counter() - start_time
                        if data.get("done"):
                            return {"reply": (number, event["chat_id"], reply), "first": first}

            yield run_chat

    def count_complete_replies(self, replies: list[Any], text: str) -> int:
        def fetch_text(number: int, chat: str, reply: str) -> str:
            response = http.get(
                f"/api/v1/chats/{chat}", headers={"Authorization": f"Bearer {self.keys[number]}"}
            ).json()
            output = response["chat"]["history"]["messages"][reply].get("output", [])
            return "".join(part["text"] for item in output for part in item["content"])

        with httpx.Client(base_url=self.url, timeout=60) as http:
            return sum(fetch_text(*reply) == text for reply in replies)


@contextmanager
def open_webui(program: Path, mock: str, user_count: int) -> Iterator[OpenWebUI]:
    port = find_free_port()
    url, command = f"http://127.0.0.1:{port}", [program, "serve", "--host", "127.0.0.1", "--port", port]
    settings = SETTINGS | {"OPENAI_API_BASE_URL": mock, "RAG_OPENAI_API_BASE_URL": mock}
    with run_peer_server(command, f"{url}/health", "DATA_DIR", **settings) as pid, httpx.Client(timeout=60) as http:

        def add(path: str, name: str) -> str:
            account = {"name": name, "email": f"{name}@example.org", "password": secrets.token_hex(), "role": "user"}
            return http.post(f"{url}/api/v1/auths/{path}", json=account).raise_for_status().json()["token"]

        http.headers["Authorization"] = f"Bearer {add('signup', 'admin')}"
        yield OpenWebUI(url, pid, [add("add", f"user-{number}") for number in range(user_count)])
