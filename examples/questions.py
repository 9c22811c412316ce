"""Questions over the text files in `notes/`, or in the folder that NOTES names: embed, search, rerank, answer.

roundhouse serve --pipeline examples/questions.py    # then chat with the model "questions"
roundhouse pipeline run examples/questions.py '{"input": "When does the museum open?"}'
"""

import os
from pathlib import Path

import numpy as np

from roundhouse.pipeline import ModelOp, Op, Pipeline, ReadOp, call, op

NOTES = Path(os.environ.get("NOTES") or Path(__file__).parent / "notes")


class Search(Op):
    def init_op(self):
        files = sorted(path for path in NOTES.rglob("*") if path.suffix in (".txt", ".md"))
        paragraphs = (part.strip() for path in files for part in path.read_text("utf-8-sig").split("\n\n"))
        self.passages, self.vectors = list(filter(None, paragraphs)), None
        if not self.passages:
            raise ValueError(f"{NOTES} has no text.")

    def preprocess(self, question, embedded):
        return question["input"], embedded["embedding"]

    def process(self, data):
        if self.vectors is None:  # at the first question; this op has one thread
            batches = (self.passages[start : start + 512] for start in range(0, len(self.passages), 512))
            self.vectors = np.vstack(
                [call("embedder", {"input": each, "truncate": True})["embeddings"] for each in batches]
            )
        query, vector = data
        nearest = np.argsort(-self.vectors @ vector)[:20]
        return {"query": query, "documents": [self.passages[index] for index in nearest]}


question = ReadOp()
embedded = ModelOp("embedder", question, source="sentence-transformers/all-MiniLM-L6-v2")
found = Search(question, embedded)
ranked = ModelOp("reranker", found, source="cross-encoder/ms-marco-MiniLM-L6-v2", arguments={"top_n": 2})


@op(question, ranked)
def prompt(question, ranked):
    notes = "\n".join(each["text"] for each in ranked["results"])
    return {"input": f"{notes}\n\nAnswer from the notes above. {question['input']}"}


answer = ModelOp("writer", prompt, source="HuggingFaceTB/SmolLM2-360M-Instruct")

Pipeline("questions", answer, files=["notes"])
