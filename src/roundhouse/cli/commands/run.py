"""`roundhouse run`: an answer or a conversation in the terminal."""

import io
import os
import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
import typer.core

from roundhouse.cli.app import Adapter, Strategy, app, home_database
from roundhouse.cli.display import Bars
from roundhouse.cli.runnable import run_module
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.logs import printable

if TYPE_CHECKING:
    from roundhouse.local import Model


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """All that follows a module is its own, also what looks like one of our options."""
        if args and not args[0].startswith("-") and run_module(args[0], args[1:]):
            raise typer.Exit
        return super().parse_args(ctx, args)


@app.command(cls=_Command)
def run(
    source: Annotated[str, typer.Argument(help="A model's name, a Hugging Face id, a folder or a file.")],
    prompt: Annotated[str | None, typer.Argument(help="Without it: standard input, or a chat on a terminal.")] = None,
    adapter: Adapter = None,
    strategy: Strategy = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always picks the likeliest token.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
) -> None:
    """Answer a prompt, or chat; or give the arguments to a module's @runnable method. Needs no running server."""
    if raw and system:
        raise InvalidRequest("--raw has no system message.")
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what this terminal's encoding lacks
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    history = [{"role": "system", "content": system}] if system else []
    with Bars() as bars:
        model, sampling = _open(source, adapter, strategy, bars)
    options = {**sampling, **{key: value for key, value in options.items() if value is not None}}

    def answer(text: str) -> None:
        turn = {"role": "user", "content": text}
        reply = _print(
            model.generate(text, **options) if raw else model.chat([*history, turn], **options), prompt is None
        )
        history.extend([turn, {"role": "assistant", "content": reply}])

    with model:
        if prompt is not None:
            answer(prompt)
            return
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        print("Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit ends the chat.", file=sys.stderr)
        with suppress(EOFError, KeyboardInterrupt):
            while (text := input("\n> ").strip()) != "/exit":
                if text == "/clear":
                    del history[bool(system) :]
                elif text:
                    try:
                        answer(text)
                    except InvalidRequest as error:
                        print(f"Error: {printable(error.message)}", file=sys.stderr)
        print()


def _open(source: str, adapter: str | None, strategy: str | None, bars: Bars) -> tuple["Model", Mapping[str, Any]]:
    """A name's present version and its sampling, or else a source."""
    from roundhouse import local
    from roundhouse.cli.config import read_config
    from roundhouse.pool.settings import known_as
    from roundhouse.store.instance import read_names

    config, database = read_config({"strategy": strategy}), home_database()
    names = read_names(database, config.instance or "default")
    record = names.get(source if os.path.exists(source) else known_as(source, names))
    if not record or adapter:
        return local.load(source, adapter=adapter, strategy=config.strategy, progress=bars.update), {}
    spec = record.serving[0].spec
    spec = replace(spec, strategy=strategy or spec.strategy)
    return local.start(spec, database, bars.report), record.settings.get("sampling", {})


def _print(pieces: Generator[str, None, Any], interruptible: bool) -> str:
    text = ""
    with closing(pieces), suppress(*[KeyboardInterrupt] * interruptible):
        for piece in pieces:
            text += piece
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
    return text
