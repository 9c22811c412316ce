"""Texts as a conversation, for the embedders and rerankers that sentence-transformers gives a chat template."""

import re
from collections.abc import Mapping
from pathlib import Path

from roundhouse.chat.template_files import read_named_tokens, read_templates
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.tasks import Pair

_READS_PARTS = re.compile(r"""content\[0\]|\.type|["']type["']|message\.content\[""")


class TextTemplate:
    def __init__(self, paths: Mapping[str, Path], form: str, variables: Mapping[str, object]) -> None:
        """With the `form` "flat" a message's content is text, and with "structured" a list of parts."""
        if not (template := read_templates(paths).get("default")):
            raise ModelError("The model's modality_config asks for messages, but it has no chat template.")
        self._template, self._named = template, read_named_tokens(paths) | dict(variables)
        self._parts = form == "structured" or (form == "auto" and bool(_READS_PARTS.search(template.source)))

    def render(self, given: str | Pair, prompt: str, task: str | None) -> str:
        turns = {"query": given.first, "document": given.second} if isinstance(given, Pair) else {"user": given}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._parts else text}
            for role, text in (({"system": prompt} if prompt else {}) | turns).items()
        ]
        variables = {"messages": messages, **({"task": task} if task else {})}
        try:
            return self._template.render(
                {"tools": None, "documents": None, "add_generation_prompt": False, **self._named, **variables}
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise InvalidRequest(f"The model's chat template refused this input: {error!s:.500}") from None

    def samples(self, like: str | Pair, prompt: str, task: str | None) -> list[str]:
        """Two renderings whose texts differ, so that what they end with is the template's own."""
        fillers = ("0", "1 2 3 4")
        if isinstance(like, Pair) and not all(
            map(self.render(Pair("alpha", "omega"), "", None).count, ("alpha", "omega"))
        ):
            raise ModelError("The model's chat template leaves out the role query or document, so it reads no pairs.")
        return [self.render(Pair(each, each) if isinstance(like, Pair) else each, prompt, task) for each in fillers]
