# /// script
# dependencies = ["rank-bm25"]
# ///
"""Questions over documents, for several tenants: search, rerank, and a streamed answer with its citations.

Everyone may ask about the text files in `notes/`, or in the folder that NOTES names. Those in `notes/shop/` are only
for the key that is named shop, and so on. After changing them, run `roundhouse swap questions examples/questions.py`.

roundhouse serve --pipeline examples/questions.py    # then chat with the model "questions"
roundhouse pipeline run examples/questions.py '{"input": "When does the museum open?"}'
"""

import os
import re
from pathlib import Path

from pydantic import BaseModel, Field
from rank_bm25 import BM25Plus

from roundhouse import NotFound
from roundhouse.pipeline import ModelOp, Op, Pipeline, ReadOp, current_request, op, stream

NOTES = Path(os.environ.get("NOTES") or Path(__file__).parent / "notes")


class Question(BaseModel):
    """Answer a question from the caller's documents."""

    input: str = Field(min_length=1, max_length=2000, description="The question.")


def words(text):
    return re.findall(r"\w+", text.casefold())


def passages(paths):
    return [
        {"source": path.relative_to(NOTES).as_posix(), "text": text.strip()}
        for path in sorted(paths)
        if path.suffix in (".txt", ".md")
        for text in path.read_text("utf-8-sig").split("\n\n")
        if words(text)
    ]


class Search(Op):
    def init_op(self):
        shared = passages(NOTES.iterdir())
        tenants = {each.name: shared + passages(each.rglob("*")) for each in NOTES.iterdir() if each.is_dir()}
        self.indexes = {
            tenant: (BM25Plus([words(each["text"]) for each in own]), own)
            for tenant, own in {None: shared, **tenants}.items()
            if own
        }

    def process(self, question: Question):
        # The key is verified. `user` is only what a client says, so it must not open another's documents.
        if not (found := self.indexes.get(current_request().key) or self.indexes.get(None)):
            raise NotFound("There are no documents for this key.")
        index, own = found
        best = index.get_top_n(words(question.input), own, 20)
        return {"query": question.input, "documents": [each["text"] for each in best], "passages": best}


found = Search(ReadOp())
ranked = ModelOp("reranker", found, source="cross-encoder/ms-marco-MiniLM-L6-v2", arguments={"top_n": 2})


@op(found, ranked, concurrency=16)
def answer(found, ranked):
    cited = [found["passages"][each["index"]] for each in ranked["results"]]
    yield {"citations": cited}
    notes = "\n".join(each["text"] for each in cited)
    yield from stream("writer", {"input": f"{notes}\n\nAnswer from the notes above. {found['query']}"})


Pipeline("questions", answer, files=["notes"], models={"writer": "HuggingFaceTB/SmolLM2-360M-Instruct"})
