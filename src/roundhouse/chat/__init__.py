"""Between conversations and tokens: tokenizers, chat templates, and the formats of tool calls and reasoning."""
