"""What each route does and takes. Routes read their own bodies, within limits, so FastAPI cannot see that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roundhouse.api import llama_server, scoring
from roundhouse.api.admin import config, datasets, evals, first_models, jobs, keys, traffic
from roundhouse.api.admin import models as admin
from roundhouse.api.anthropic import schema as anthropic
from roundhouse.api.http.body import Body
from roundhouse.api.ollama import schema as ollama
from roundhouse.api.openai import audio, batches, embeddings, files, fine_tuning, images, schema, stored_completions
from roundhouse.api.openai.responses import schema as responses
from roundhouse.api.paddle import hub
from roundhouse.pool.settings import Settings


@dataclass(frozen=True)
class Entry:
    summary: str
    body: Any = None  # a type, or several whose fields go together
    example: Mapping[str, Any] | None = None
    query: Mapping[str, str] = field(default_factory=dict)  # each parameter's meaning
    answers: tuple[str, ...] = ("application/json",)
    form: bool = False  # the body is a form with a `file`


_OBJECT = dict[str, Any]
_EVENTS = ("application/json", "text/event-stream")
_LINES = ("application/json", "application/x-ndjson")
_PAGED = {"after": "The id of the last item of the page before.", "limit": "The most items."}
_CHAT = {"model": "chat", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
_PROMPT = {"model": "chat", "prompt": "Once upon a time"}
_TEXTS = {"model": "embedder", "input": ["a train", "a station"]}
_NAME = {"name": "chat"}
_EMBED = Entry("Turn texts into vectors.", embeddings.EmbeddingsBody, _TEXTS)
_RERANK = Entry(
    "Sort documents by their relevance to a query.",
    scoring.RerankBody,
    {"model": "reranker", "query": "When does it open?", "documents": ["At nine.", "It is red."]},
)


def _listening(summary: str) -> Entry:
    return Entry(summary, audio.ListenForm, {"model": "whisper"}, answers=(*_EVENTS, "text/*"), form=True)


def _change(summary: str, body: type[Body] = admin.Named, **example: Any) -> Entry:
    return Entry(summary, body, _NAME | example, answers=_LINES)


SECTIONS: Mapping[str, Mapping[str, Entry]] = {
    "Text": {
        "POST /v1/chat/completions": Entry("Answer a conversation.", schema.ChatBody, _CHAT, answers=_EVENTS),
        "GET /v1/chat/completions": Entry(
            "List the recorded chat completions.",
            query=_PAGED
            | {"model": "Only this name's.", "metadata[KEY]": "Only those with this value.", "order": "asc or desc."},
        ),
        "GET /v1/chat/completions/{identity}": Entry("Get a recorded chat completion."),
        "GET /v1/chat/completions/{identity}/messages": Entry("List the messages that it answered.", query=_PAGED),
        "POST /v1/chat/completions/{identity}": Entry(
            "Replace its metadata.", stored_completions.Update, {"metadata": {"team": "desk"}}
        ),
        "DELETE /v1/chat/completions/{identity}": Entry("Delete a recorded answer, of any dialect."),
        "POST /v1/feedback": Entry(
            "Rate or correct a recorded answer.", stored_completions.Feedback, {"id": "chatcmpl-123", "score": True}
        ),
        "POST /v1/completions": Entry("Continue a text.", schema.CompletionBody, _PROMPT, answers=_EVENTS),
        "POST /v1/responses": Entry(
            "Answer, and keep the conversation.",
            responses.ResponsesBody,
            {"model": "chat", "input": "What is the capital of France?"},
            answers=_EVENTS,
        ),
        "GET /v1/responses/{identity}": Entry("Get a stored response."),
        "GET /v1/responses/{identity}/input_items": Entry("List the items that it answered.", query=_PAGED),
        "POST /v1/responses/input_tokens": Entry(
            "Count a request's tokens.", responses.CountBody, {"model": "chat", "input": "Hello"}
        ),
        "DELETE /v1/responses/{identity}": Entry("Delete a stored response."),
        "POST /infill": Entry(
            "Fill in the middle of a text.",
            llama_server.InfillBody,
            {"model": "coder", "input_prefix": "def double(x):\n", "input_suffix": "\nprint(double(2))"},
            answers=_EVENTS,
        ),
        "POST /tokenize": Entry(
            "Turn a text, or a conversation's prompt, into tokens.",
            llama_server.TokenizeBody | llama_server.TokenizeChat,
            {"model": "chat", "content": "Hello"},
        ),
        "POST /detokenize": Entry(
            "Turn tokens into text.", llama_server.DetokenizeBody, {"model": "chat", "tokens": [7]}
        ),
        "GET /v1/models": Entry("List the names, loaded or not."),
        "GET /v1/models/{name}": Entry("Get one name."),
    },
    "Other kinds of model": {
        "POST /v1/embeddings": _EMBED,
        "POST /embeddings": _EMBED,
        "POST /rerank": _RERANK,
        "POST /v1/rerank": _RERANK,
        "POST /v2/rerank": _RERANK,
        "POST /v1/classify": Entry(
            "Label texts or pictures.", scoring.ClassifyBody, {"model": "sst2", "input": "A fine journey."}
        ),
        "POST /v1/audio/transcriptions": _listening("Write down a recording."),
        "POST /v1/audio/translations": _listening("Write down a recording in English."),
        "POST /v1/audio/speech": Entry(
            "Read a text aloud.", audio.SpeechBody, {"model": "voice", "input": "All aboard."}, answers=("audio/*",)
        ),
        "POST /v1/images/generations": Entry(
            "Draw pictures.", images.GenerationBody, {"model": "painter", "prompt": "a red engine", "seed": 1}
        ),
    },
    "Pipelines and modules": {
        "POST /pipelines/{name}": Entry(
            "Run a pipeline on a JSON object, or on a file sent with its own type.",
            _OBJECT,
            {"text": "A fine journey."},
            {"timeout": "Seconds.", "priority": "'bulk' gives way to others.", "name": "The file's name."},
            _EVENTS,
        ),
        "POST /modules/{name}": Entry(
            "Call a module. The body is its method's arguments, and the answer its result.",
            _OBJECT,
            {"texts": ["a train"]},
            {"timeout": "Seconds.", "priority": "'bulk' gives way to others."},
            _EVENTS,
        ),
        "GET /admin/pipelines/{name}": Entry("Get a pipeline's graph, with each op's timing."),
        "GET /admin/runs/{name}": Entry("List a pipeline's latest requests, and how each ended."),
        "GET /admin/traces/{name}": Entry("Get them as a Chrome trace.", query={"request": "Only the one of this id."}),
    },
    "Managing models": {
        "GET /admin/models": Entry("Show every name, the nodes and the memory."),
        "GET /admin/models/{name}": Entry("Show one name."),
        "PUT /admin/models/{name}": Entry(
            "Create or swap a name. The answer comes once the new version serves.",
            (admin.Swap, Settings),
            {"source": "HuggingFaceTB/SmolLM2-360M-Instruct"},
            answers=_LINES,
        ),
        "PATCH /admin/models/{name}": Entry(
            "Change a name's settings.", (Settings, admin.Trial), {"pinned": True}, answers=_LINES
        ),
        "POST /admin/create": _change(
            "Make a name from what a Modelfile says.", admin.Creation, name="b", **{"from": "chat"}
        ),
        "DELETE /admin/models/{name}": Entry(
            "Remove a name, and the files that only it used.", query={"expect": "The version that it must serve."}
        ),
        "GET /admin/history/{name}": Entry("List a name's versions: when, by which key, and why."),
        "POST /admin/apply": Entry(
            "Bring the names to the config file. Only the command may ask.",
            config.Application,
            {"dry_run": True},
            answers=_LINES,
        ),
        "GET /admin/suggestions": Entry("List a few models that fit this machine, and those that Ollama has on it."),
        "POST /admin/import": Entry(
            "Make a name of each model that Ollama or a folder has.", first_models.Import, {}, answers=_LINES
        ),
        "POST /admin/cancel": Entry("Call off a name's swaps that have not taken effect.", admin.Cancel, _NAME),
        "POST /admin/load": _change("Load a name now."),
        "POST /admin/unload": _change("Free a name's memory, once its requests have ended."),
        "POST /admin/split": _change("Move the share of requests that the newer version gets.", admin.Split, weight=1),
        "POST /admin/rollback": _change("Go back one version, or to any that is kept.", admin.Rollback),
        "POST /admin/prune": Entry("Remove unused files, after cutting each history.", admin.Prune, {"keep": 3}),
    },
    "Fine-tuning": {
        "POST /v1/fine_tuning/jobs": Entry(
            "Train an adapter on an uploaded file.",
            fine_tuning.JobBody,
            {"model": "chat", "training_file": "file-123", "suffix": "support"},
        ),
        "GET /v1/fine_tuning/jobs": Entry(
            "List the jobs on text.", query=_PAGED | {"metadata[KEY]": "Only those with this value."}
        ),
        "GET /v1/fine_tuning/jobs/{job}": Entry("Get a job."),
        "POST /v1/fine_tuning/jobs/{job}/cancel": Entry("Cancel a job."),
        "POST /v1/fine_tuning/jobs/{job}/pause": Entry("Pause a job, which frees its memory."),
        "POST /v1/fine_tuning/jobs/{job}/resume": Entry("Let a paused job go on from its last checkpoint."),
        "GET /v1/fine_tuning/jobs/{job}/events": Entry("List a job's messages and steps.", query=_PAGED),
        "GET /v1/fine_tuning/jobs/{job}/checkpoints": Entry("List a job's results.", query=_PAGED),
        "POST /admin/datasets/preview": Entry(
            "Show how an uploaded file would be read.", datasets.Preview, {"file": "file-123"}
        ),
        "POST /admin/traffic/list": Entry("List recorded conversations, the latest first.", traffic.Listing, _NAME),
        "POST /admin/traffic/delete": Entry("Delete recorded conversations.", traffic.Selection, {"user": "u-123"}),
        "GET /admin/split/{name}": Entry("Show each side of a name's split."),
        "POST /admin/evals": Entry(
            "Score what several models answer to a file's examples.",
            evals.Eval,
            {"models": ["chat", "support"], "data": "/data/tickets.csv"},
            answers=_LINES,
        ),
        "POST /admin/jobs": Entry(
            "Train on files that the server has: a table, or pictures with kohya's keys.",
            jobs.Submission | jobs.KohyaSubmission,
            {"base": "chat", "data": "/data/tickets.csv", "name": "support"},
        ),
        "GET /admin/jobs": Entry("List every job."),
        "GET /admin/jobs/{job}": Entry("Get a job, with its events.", query={"after": "The id of the last one seen."}),
        "GET /admin/jobs/{job}/records": Entry("List the ids of the recorded conversations that it used."),
        "GET /admin/jobs/{job}/samples/{name}": Entry("Get a sample picture.", answers=("image/png",)),
        "POST /admin/jobs/{job}/cancel": Entry("End a job and all its processes."),
        "POST /admin/jobs/{job}/promote": Entry("Give a job's result its name.", jobs.Promotion, {"split": 0.1}),
        "DELETE /admin/jobs/{job}": Entry("Remove a finished job's record and folder."),
    },
    "Files and batches": {
        "POST /v1/files": Entry("Upload a file.", files.UploadForm, {"purpose": "fine-tune"}, form=True),
        "GET /v1/files": Entry("List the files.", query=_PAGED | {"purpose": "Only these.", "order": "asc or desc."}),
        "GET /v1/files/{identity}": Entry("Describe a file."),
        "GET /v1/files/{identity}/content": Entry("Download a file.", answers=("application/octet-stream",)),
        "DELETE /v1/files/{identity}": Entry("Delete a file."),
        "POST /v1/batches": Entry(
            "Answer a file of requests, giving way to other work.",
            batches.BatchBody,
            {"input_file_id": "file-123", "endpoint": "/v1/embeddings"},
        ),
        "GET /v1/batches": Entry("List the batches.", query=_PAGED),
        "GET /v1/batches/{identity}": Entry("Get a batch."),
        "POST /v1/batches/{identity}/cancel": Entry("Cancel a batch. What it has answered is kept."),
    },
    "The server": {
        "GET /health": Entry("200 while the server runs."),
        "GET /ready": Entry("200 once the models named at start serve; otherwise 503."),
        "GET /metrics": Entry("Metrics for Prometheus.", answers=("text/plain",)),
        "GET /admin/keys": Entry("List the keys and their limits."),
        "POST /admin/keys": Entry(
            "Make a key. From the first on, every request needs one.", keys.NewKey, {"name": "ops", "role": "admin"}
        ),
        "DELETE /admin/keys/{name}": Entry("Revoke a key."),
        "GET /admin/usage": Entry(
            "Get requests, tokens and errors by key, name and day.",
            query={"since": "The first day.", "key": "Only this key's.", "model": "Only this name's."},
        ),
        "POST /admin/stop": Entry("Stop once the open requests have ended."),
    },
    "Anthropic's clients": {
        "POST /v1/messages": Entry(
            "Answer a conversation.", anthropic.MessagesBody, _CHAT | {"max_tokens": 100}, answers=_EVENTS
        ),
        "POST /v1/messages/count_tokens": Entry("Count a conversation's tokens.", anthropic.CountBody, _CHAT),
    },
    "Ollama's clients": {
        "POST /api/chat": Entry("Answer a conversation.", ollama.OllamaChat, _CHAT, answers=_LINES),
        "POST /api/generate": Entry("Answer a prompt.", ollama.OllamaGenerate, _PROMPT, answers=_LINES),
        "POST /api/embed": Entry("Turn texts into vectors.", ollama.OllamaEmbed, _TEXTS),
        "POST /api/embeddings": Entry(
            "Turn one text into a vector.", ollama.OllamaEmbeddings, {"model": "embedder", "prompt": "a train"}
        ),
        "GET /api/tags": Entry("List the names."),
        "GET /api/ps": Entry("List the loaded names."),
        "POST /api/show": Entry("Describe a name.", ollama.Named, {"model": "chat"}),
        "POST /api/pull": Entry("Fetch from Hugging Face.", ollama.Named, {"model": "chat"}, answers=_LINES),
        "POST /api/copy": Entry("Give a version another name.", ollama.Copy, {"source": "chat", "destination": "b"}),
        "POST /api/create": Entry(
            "Make a name from what a Modelfile says.",
            ollama.Create,
            {"model": "b", "from": "chat", "system": "Answer in French."},
            answers=_LINES,
        ),
        "HEAD /api/blobs/{digest}": Entry("Ask whether the file with this digest, sha256:HEX, is stored."),
        "POST /api/blobs/{digest}": Entry("Store the body as that file, for /api/create."),
        "DELETE /api/delete": Entry("Remove a name.", ollama.Named, {"model": "b"}),
        "GET /api/version": Entry("The version of Ollama whose API this is."),
    },
    "PaddleHub's clients": {
        "POST /predict/{module}": Entry("Call a module.", _OBJECT, {"texts": ["a train"]}, answers=_EVENTS),
        "POST /BertService/inference": Entry(
            "Turn token ids into vectors.", hub.BertBody, {"instances": [{"token_ids": [101, 102]}]}
        ),
    },
    "lora-scripts' clients": {
        "POST /api/run": Entry(
            "Queue a job with kohya's keys. The outcome is in the body's status.",
            _OBJECT,
            {"pretrained_model_name_or_path": "sd.safetensors", "train_data_dir": "train/fox", "output_name": "fox"},
        ),
        "GET /api/tasks": Entry("List those jobs."),
        "GET /api/tasks/terminate/{task}": Entry("Cancel one."),
        "GET /api/graphic_cards": Entry("List the GPUs of the server's machine."),
    },
}
