"""`roundhouse data preview`."""

import json
import sys
from itertools import groupby
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Port, app, home_database
from roundhouse.cli.display import Bars
from roundhouse.core.system.logs import printable

group = typer.Typer(no_args_is_help=True, help="Look at training data.", rich_markup_mode=None)
app.add_typer(group, name="data")

PromptColumn = Annotated[str | None, typer.Option(help="The column with the user's message.")]
AnswerColumn = Annotated[str | None, typer.Option(help="The column with the answer to learn.")]
SystemColumn = Annotated[str | None, typer.Option(help="The column with the system message.")]
TextColumn = Annotated[str | None, typer.Option(help="The column to learn as plain text.")]
IgnoreColumns = Annotated[
    list[str] | None, typer.Option("--ignore-column", help="One that is no mark of a bad answer.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Encoding = Annotated[str | None, typer.Option(help="Of a text file that is not UTF-8 or UTF-16.")]
SkipInvalid = Annotated[bool | None, typer.Option("--skip-invalid", help="Leave out rows that cannot be used.")]


@group.command()
def preview(
    data: Annotated[list[str], typer.Argument(help="Files, or datasets' ids on Hugging Face.")],
    base: Annotated[
        str | None, typer.Option(help="Render as this source or served name would, and count the tokens.")
    ] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="How many examples to show.")] = 3,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    system_column: SystemColumn = None,
    text_column: TextColumn = None,
    ignore_columns: IgnoreColumns = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="The most tokens of an example.")] = None,
    port: Port = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every example as a line of JSON.")] = False,
) -> None:
    """Show how a dataset is read, what would be learned, and which rows cannot be used. Exits with 1 if any cannot."""
    from roundhouse.training.data.examples import read_dataset
    from roundhouse.training.data.sources import anchored, files_of
    from roundhouse.training.options import Options

    options = Options(prompt_column, answer_column, system_column, text_column, ignore_columns or (), sheet, encoding)
    files, tokenize, has_rejects = files_of(list(map(anchored, data))), base and _tokenizing(base, port), False
    for path, label in files:
        dataset, where = read_dataset(path, options, label), f"{label}: " * (len(files) > 1)
        rendered, totals = (
            _render(dataset, tokenize, max_length or options.max_length, count) if tokenize else (None, "")
        )
        if not base and any(
            "reasoning_content" in turn for _, each in dataset.examples for turn in each.get("messages", ())
        ):
            dataset.notes.append("Reasoning is left out unless the base has a format for it, which --base shows.")
        if as_json:
            for _, example in dataset.examples:
                print(json.dumps(example))
        else:
            for index, (number, example) in enumerate(dataset.examples[:count]):
                print(
                    printable(
                        f"--- {where}{dataset.unit} {number}\n{rendered[index] if rendered else _plainly(example)}"
                    )
                )
            print(f"\n{len(dataset.examples)} examples{totals}. What is learned stands [[in double brackets]].")
        for line in (*dataset.notes, *(f"Cannot be used: {each}" for each in dataset.complaints(100))):
            print(printable(where + line), file=sys.stderr)
        has_rejects |= bool(dataset.rejects)
    if has_rejects:
        raise typer.Exit(1)


def _plainly(example: dict[str, Any]) -> str:
    from roundhouse.core.examples import is_learned, written

    if "text" in example:
        return f"[[{example['text']}]]"
    tools = ", ".join(each["function"]["name"] for each in example.get("tools", ()))
    lines = [f"tools: {tools}"] * bool(tools)
    lines += [
        f"{each['role']}: " + ("[[{}]]" if is_learned(each) else "{}").format(written(each))
        for each in example["messages"]
    ]
    return "\n".join([*lines, *(f"rejected: {written(each)}" for each in example.get("rejected", ()))])


def _tokenizing(base: str, port: int | None) -> Any:
    """A name is read from the home, so no server has to run."""
    from roundhouse.cli.client import instance_of
    from roundhouse.core.errors import InvalidRequest
    from roundhouse.core.spec import ModelSpec
    from roundhouse.store.files.holds import Hold
    from roundhouse.store.instance import read_names
    from roundhouse.store.resolving import sources
    from roundhouse.training.data.tokenized import Tokenizing

    with Hold(database := home_database()) as hold, Bars() as bars:
        if record := read_names(database, instance_of(database, port)).get(base):
            spec = record.serving[0].spec
        else:
            found = sources.resolve(hold, base, None, bars.report)
            spec = ModelSpec(found.engine, found.files, adapter=found.adapter)
        if spec.engine != "text":
            raise InvalidRequest(
                f"{base} runs on the {spec.engine} engine, and only the text engine's models can be tuned."
            )
        return Tokenizing(hold.home, spec)


def _render(dataset: Any, tokenize: Any, longest: int, count: int) -> tuple[list[str], str]:
    tokenizer, examples = tokenize.processor.tokenizer, [segments for _, segments in tokenize(dataset, longest)]

    def marked(segment: Any) -> str:
        labels, text = set(segment.labels), ""
        for learned, run in groupby(enumerate(segment.tokens), lambda each: each[0] in labels):
            piece = b"".join(tokenizer.piece(token) for _, token in run).decode(errors="replace")
            text += f"[[{piece}]]" if learned else piece
        return text

    tokens, learned = (sum(len(getattr(s, part)) for each in examples for s in each) for part in ("tokens", "labels"))
    shown = ["\n\n".join(map(marked, each)) for each in examples[:count]]
    return shown, f", {tokens} tokens, {learned} of them learned"
