"""sentence-transformers behind LitServe, with batching on: a peer of `embeddings.py`. Arguments: model, port."""

import sys

import litserve
from sentence_transformers import SentenceTransformer


class Embedder(litserve.LitAPI):
    def setup(self, device):
        self.model = SentenceTransformer(sys.argv[1], device="cpu")

    def decode_request(self, request):
        return request["input"]

    def predict(self, batch):
        # Small batches are its fastest on a CPU: it sorts by length first, so they have little padding.
        vectors = iter(self.model.encode([text for texts in batch for text in texts], batch_size=8).tolist())
        return [[next(vectors) for _ in texts] for texts in batch]

    def encode_response(self, output):
        return {"data": [{"embedding": vector} for vector in output]}


if __name__ == "__main__":
    server = litserve.LitServer(
        Embedder(max_batch_size=32, batch_timeout=0.005, api_path="/v1/embeddings"), accelerator="cpu"
    )
    server.run(host="127.0.0.1", port=int(sys.argv[2]), log_level="warning", generate_client_file=False)
