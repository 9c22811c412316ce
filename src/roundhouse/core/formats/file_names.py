"""The names of a model's files that both the store and the engines know."""

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TEXT_MODULE_CONFIGS = tuple(  # sentence-transformers reads the first that there is
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
DRAFT = "draft/"  # before the names of a draft model's files, among a model's own
