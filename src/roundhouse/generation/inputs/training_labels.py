"""Which tokens of an example are learned. Training and scoring both come here, and prompts are the serving ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import Message, conversation_of
from roundhouse.generation.inputs.input_processor import InputProcessor


@dataclass(frozen=True)
class Segment:
    tokens: list[int]
    labels: list[int]  # the positions of the tokens to predict


def segments_of(example: Mapping[str, Any], processor: InputProcessor, longest: int) -> list[Segment]:
    if "text" in example:
        tokens = processor.tokenizer.encode(example["text"], add_special=True) + processor.end_tokens[:1]
        # Windows overlap by the one token that each begins with, so every later token is predicted once.
        windows = [tokens[start : start + longest] for start in range(0, len(tokens) - 1, longest - 1)]
        return [Segment(window, list(range(1, len(window)))) for window in windows]

    messages, segments = conversation_of(example["messages"]), list[Segment]()
    for index, message in enumerate(example["messages"]):
        if message["role"] == "assistant" and message.get("weight") != 0:
            prompt, answer = _turn(messages[: index + 1], example.get("template_options", {}), processor)
            labels = list(range(len(prompt), len(prompt) + len(answer)))
            # Turns share a segment unless the template rewrites earlier ones, as those that drop reasoning do.
            if segments and prompt[: len(segments[-1].tokens)] == segments[-1].tokens:
                labels = segments.pop().labels + labels
            segments.append(Segment(prompt + answer, labels))
    if (size := max((len(each.tokens) for each in segments), default=0)) > longest:
        raise InvalidRequest(f"it has {size} tokens, and the limit is {longest}")
    return segments


def _turn(
    messages: Sequence[Message], options: Mapping[str, Any], processor: InputProcessor
) -> tuple[list[int], list[int]]:
    """The tokens that a server would be given for the last turn, and those it should answer with, through the end."""
    chat, ends = processor.chat, processor.answer_ends
    before, whole = (
        chat.render(messages[:-1], options),
        chat.render(messages, {**options, "add_generation_prompt": False}),
    )
    prompt, tokens = chat.encode(before), chat.encode(whole)
    if tokens[: len(prompt)] == prompt:
        answer = tokens[len(prompt) :]
    elif whole.startswith(before):  # a token would span the prompt's end, which generation cannot produce
        answer = chat.encode(whole[len(before) :])
    else:
        answer = processor.tokenizer.encode_literally(messages[-1].text)
    end = next((index for index, token in enumerate(answer) if token in ends), None)
    if not prompt or not answer[:end]:
        raise InvalidRequest("the model's chat template leaves its prompt or its answer empty")
    return prompt, answer + ends[:1] if end is None else answer[: end + 1]
