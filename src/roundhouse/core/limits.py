"""Every size, depth and count that a request is held to. `docs/api.md` states them."""

BODY_BYTES = 16 * 2**20
BODY_SECONDS = 60
JSON_DEPTH = 64
JSON_VALUES = 1_000_000
OPEN_REQUESTS = 1024  # for one model, waiting and running together
OPEN_SEQUENCES = 4096  # the same, counting every choice of every prompt
CHOICES = 128  # prompts times `n`
MESSAGES = 10_000
TOKENS = 2**24  # any count of tokens, before the model's own context applies
STOPS = 64  # of each kind
STOP_LENGTH = 1024  # characters or tokens
TOP_LOGPROBS = 20
LOGIT_BIASES = 4096
SECONDS = 7 * 86400
TEMPLATE_SECONDS = 5
PROMPT_CHARACTERS = 2 * BODY_BYTES  # as rendered by a chat template
QUEUE_SECONDS = 3600  # for a model to be loaded, or to get its turn in memory
STALLED_CLIENT_SECONDS = 60  # for a client to take the next piece of a stream
NAME_LENGTH = 200
WORKERS = 64  # replicas of one model
HISTORY = 20  # versions that a name can roll back through
IDLE_ADAPTERS = 32  # kept in one worker
ADAPTER_RANK = 1024
CONFIG_BYTES = 2**20
