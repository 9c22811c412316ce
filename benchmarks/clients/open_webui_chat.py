"""Starts Open WebUI, gives it a tool, and sends a chat as its page does. It runs in Open WebUI's own environment.

python open_webui_chat.py URL
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

TASK = json.loads(Path(__file__).with_name("task.json").read_text())
TOOL = f'''
class Tools:
    def stock(self, plant: str) -> str:
        """{TASK["tool"]}"""
        print("TOOL RAN", plant)
        return "{TASK["result"]}"
'''
OFF = ["WEBUI_AUTH", "ENABLE_OPENAI_API", "ANONYMIZED_TELEMETRY", "ENABLE_VERSION_UPDATE_CHECK"]
SETTINGS = {"OLLAMA_BASE_URL": sys.argv[1], "RAG_EMBEDDING_ENGINE": "ollama", "OFFLINE_MODE": "true", "DATA_DIR": "."}

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
command = [Path(sys.executable).with_name("open-webui"), "serve", "--host", "127.0.0.1", "--port", str(port)]
server = subprocess.Popen(command, env={**os.environ, **SETTINGS, **dict.fromkeys(OFF, "false")})
page = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=600)


def post(path: str, body: object) -> dict:
    return page.post(path, json=body).raise_for_status().json()


try:
    while server.poll() is None:
        try:
            page.headers["Authorization"] = f"Bearer {post('/v1/auths/signin', {'email': '', 'password': ''})['token']}"
            break
        except httpx.TransportError:
            time.sleep(1)
    post("/v1/tools/create", {"id": "shop", "name": "Shop", "content": TOOL, "meta": {"description": "Stock"}})
    [model] = (each["id"] for each in page.get("/models").json()["data"] if each["owned_by"] == "ollama")
    question = {"id": "q", "role": "user", "content": TASK["question"], "parentId": None, "childrenIds": ["a"]}
    history = {"messages": {"q": question, "a": {"id": "a", "role": "assistant", "content": "", "parentId": "q"}}}
    chat = post("/v1/chats/new", {"chat": {"models": [model], "history": history | {"currentId": "a"}}})["id"]
    asked = {
        "model": model,
        "messages": [{"role": "system", "content": TASK["instructions"]}, question],
        "stream": True,
    }
    asked |= {"tool_ids": ["shop"], "params": {"function_calling": "native"}, "user_message": question}
    post("/chat/completions", asked | {"chat_id": chat, "id": "a", "session_id": "benchmark"})
    while page.get(f"/tasks/chat/{chat}").json()["task_ids"]:
        time.sleep(1)
    print(page.get(f"/v1/chats/{chat}").json()["chat"]["history"]["messages"]["a"])
finally:
    server.kill()
