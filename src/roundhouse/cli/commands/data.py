"""`roundhouse data preview`."""

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import app, home_database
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


@group.command()
def preview(
    file: Path,
    base: Annotated[str | None, typer.Option(help="Render with this model's template, and count its tokens.")] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="How many examples to show.")] = 3,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    system_column: SystemColumn = None,
    text_column: TextColumn = None,
    ignore_columns: IgnoreColumns = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every example as a line of JSON.")] = False,
) -> None:
    """Show how a dataset is read, what would be learned, and which rows cannot be used. Exits with 1 if any cannot."""
    from roundhouse.training.data.examples import read_dataset
    from roundhouse.training.options import Options

    options = Options(prompt_column, answer_column, system_column, text_column, ignore_columns or (), sheet, encoding)
    dataset = read_dataset(file, options)
    rendered, totals = _render(dataset, base, options.max_length, count) if base else (None, "")
    if as_json:
        for _, example in dataset.examples:
            print(json.dumps(example))
    else:
        for index, (number, example) in enumerate(dataset.examples[:count]):
            print(printable(f"--- {dataset.unit} {number}\n{rendered[index] if rendered else _plainly(example)}"))
        print(f"\n{len(dataset.examples)} examples{totals}. What is learned stands [[in double brackets]].")
    for line in (*dataset.notes, *(f"Cannot be used: {each}" for each in dataset.complaints(100))):
        print(printable(line), file=sys.stderr)
    if dataset.rejects:
        raise typer.Exit(1)


def _plainly(example: dict[str, Any]) -> str:
    if "text" in example:
        return f"[[{example['text']}]]"
    forms = {("assistant", 1): "{role}: [[{content}]]"}
    return "\n".join(
        forms.get((each["role"], each.get("weight", 1)), "{role}: {content}").format(**each)
        for each in example["messages"]
    )


def _render(dataset: Any, base: str, longest: int, count: int) -> tuple[list[str], str]:
    from roundhouse.core.spec import ModelSpec
    from roundhouse.store.files.holds import Hold
    from roundhouse.store.resolving import sources
    from roundhouse.training.data.tokenized import Tokenizing

    with Hold(home_database()) as hold, Bars() as bars:
        tokenize = Tokenizing(hold.home, ModelSpec("text", sources.resolve(hold, base, None, bars.report).files))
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
