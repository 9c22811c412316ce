"""A recorded call, transcribed, then judged and summarised side by side.

roundhouse pipeline run examples/calls.py call.mp3
roundhouse pipeline batch examples/calls.py recordings/
"""

from roundhouse.pipeline import ModelOp, Pipeline, ReadOp, op

recording = ReadOp()
transcript = ModelOp("whisper", recording, source="openai/whisper-tiny")
mood = ModelOp(
    "sentiment",
    transcript,
    source="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    arguments={"truncate": True},
    when=lambda heard: heard["text"],
)


@op(transcript, when=lambda heard: heard["text"])
def instruction(heard):
    return {"input": f"Summarize this call in one sentence:\n\n{heard['text']}"}


summary = ModelOp(
    "summariser",
    instruction,
    source="HuggingFaceTB/SmolLM2-360M-Instruct",
    arguments={"max_tokens": 60, "truncate_prompt_tokens": -1},
)


@op(transcript, mood, summary)
def report(heard, mood, summary):
    """For a silent recording, `mood` and `summary` were skipped and are None."""
    return {
        "seconds": heard["duration"],
        "transcript": heard["text"],
        "mood": mood and mood["label"].lower(),
        "summary": summary and summary["text"],
    }


Pipeline("calls", report)
