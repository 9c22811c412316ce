import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.training.data.examples import read_dataset
from roundhouse.training.data.holdout import greetings_of, hold_out, identity
from roundhouse.training.options import Options

PAIRS = [("Où est le café, svp?", "007"), ('Say "hi"\ntwice; please', "NA"), ("Price?", "1.50")]
CSV = 'question,answer\n"Où est le café, svp?",007\n"Say ""hi""\ntwice; please",NA\nPrice?,1.50\n'
SEMICOLONS = 'Prompt;RESPONSE\nOù est le café, svp?;007\n"Say ""hi""\ntwice; please";NA\nPrice?;1.50\n'
TABS = 'Input\tOutput\nOù est le café, svp?\t007\n"Say ""hi""\ntwice; please"\tNA\nPrice?\t1.50\n'


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


EXPECTED = [chat(*pair) for pair in PAIRS]


def lines(make):
    return "\n".join(json.dumps(make(*pair)) for pair in PAIRS)


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name, Options(**options))

    return read


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, CSV)
    return file.getvalue()


def examples(dataset):
    assert dataset.rejects == []
    return [example for _, example in dataset.examples]


FILES = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Tickets, exported in May,\n,\n\n" + CSV + ",\n\n",
    "twice.csv": CSV.replace("Price", "question,answer\nPrice"),
    "unicode-text.txt": TABS.replace("\n", "\r\n").encode("utf-16"),
    "openai.jsonl": lines(chat) + "\n\n",
    "sharegpt.jsonl": lines(
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
    ),
    "completions.jsonl": lines(lambda q, a: {"Prompt": q, "Completion": a}).replace('"1.50"', "1.50").encode("utf-16"),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS], indent=2),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "packed.jsonl.gz": gzip.compress(lines(chat).encode()),
    "edited.jsonl": "```json\n// exported\n" + lines(chat).replace("]}", "],},") + "\n```",
    "jq.json": "\n".join(json.dumps(each, indent=2) for each in EXPECTED),
    "pandas.csv": "messages\n"
    + "".join('"{}"\n'.format(repr(each["messages"]).replace('"', '""')) for each in EXPECTED),
    "wrapped.json": json.dumps({"version": 1, "data": EXPECTED}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, name):
    assert examples(read(name, FILES[name])) == EXPECTED


def test_a_workbook_and_parquet(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Tickets")
    for row in (
        ["May"],
        [],
        [None, "Question", "Answer"],
        [None, PAIRS[0][0], 7],
        [None, *PAIRS[1]],
        [None, "Price?", 1.5],
    ):
        sheet.append(row)
    sheet["C4"].number_format, sheet["C6"].number_format = "000", "0.00"
    book.save(tmp_path / "a.xlsx")
    assert examples(read("a.xlsx")) == EXPECTED
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InvalidRequest, match=r"--sheet.*'Tickets'"):
        read("a.xlsx")
    assert examples(read("a.xlsx", sheet="Tickets")) == EXPECTED
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(EXPECTED), tmp_path / "a.parquet")
    assert examples(read("a.parquet")) == EXPECTED


def test_other_shapes(read):
    assert examples(read("a.txt", "One.\nTwo.\n\n\nThree.\n")) == [{"text": "One.\nTwo."}, {"text": "Three.\n"}]
    assert examples(read("a.tsv", 'q\ta\n"Hi" he said\tyes\n')) == [chat('"Hi" he said', "yes")]
    assert examples(read("a.json", '{"instruction": "Add", "input": "1 2", "output": 3}')) == [chat("Add\n\n1 2", "3")]
    named = read("a.csv", "Body,Team,answer\nHelp,IT,x\n", prompt_column="body", answer_column="team")
    assert examples(named) == [chat("Help", "IT")] and "'answer'" in named.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Body,Team\nHelp,IT\n", "columns are: 'Body', 'Team'.*--prompt-column"),
        ("question,answer,response\na,b,c\n", "any of the columns 'answer', 'response'"),
        ("question,answer,answer\na,b,c\n", "columns 2 and 3 have the same name, 'answer'"),
        ("q,a,good,good\na,b,no,yes\n", "columns 3 and 4 have the same name"),
        ("When do you open?,At nine.\nWhere?,Here.\n", "no header: its first row is 'When"),
        (b"\x89PNG\r\n\x1a\n", "It is a picture"),
        (b"%PDF-1.7", "It is a PDF"),
        ("<html><table><tr><td>question", "a web page"),
        (zipped("rows.csv"), "It is a zip archive. Unpack"),
        (zipped("word/document.xml"), r"a Word document \(docx"),
        (b"\xd0\xcf\x11\xe0 not really", "not a readable xls"),
        ("text,sentiment\na,b\n", "columns are: 'text', 'sentiment'"),
        ('question,answer\na,b\n"open,c\nd,e\n', "line 3 has a stray or unclosed quote"),
        ("question,answer\n", "no usable example"),
        ("", "no usable example"),
        (b"PK\x03\x04 not really", "not a readable xlsx"),
        (b"PAR1 not really", "not a readable Parquet"),
        ('[{"q": "a", "a": "b"},\n{"q"]', "not valid JSON.*line 2"),
    ],
)
def test_doubt_is_an_error_that_says_what_was_seen(read, content, message):
    with pytest.raises(InvalidRequest, match=message):
        read("a.csv", content)


def test_every_unusable_row_is_named(read):
    wizard = {"messages": [{"role": "wizard", "content": "x"}]}
    rows = [json.dumps(each) for each in (chat("a", "b"), wizard, chat("a", "b", "c"), chat("a", " "), None)]
    assert read("a.jsonl", "\n".join([*rows, "", "{oops"])).complaints() == [
        "line 2: turn 1 has the unknown role 'wizard'",
        "line 3: it ends on a user turn, so there is no answer to learn",
        "line 4: its turn 2 is empty",
        "line 5: it is not an object",
        "line 7: it is not valid JSON (Expecting property name enclosed in double quotes)",
    ]
    assert read("a.csv", 'q,a\n"two\nlines",b\nc\nd,e,f\n').complaints() == [
        "line 4: its a is empty",
        "line 5: it has 3 cells, and the header 2",
    ]


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "DATASET_BYTES", 20)
    with pytest.raises(InvalidRequest, match="limit is 20"):
        read("a.csv", CSV)


def test_conversations_that_all_open_with_a_greeting_are_told_apart():
    def talk(*questions):
        return {"messages": [turn for each in questions for turn in chat(each, "a")["messages"]]}

    rows = [talk("Hi", f"Question {index}") for index in range(100)]
    greetings = greetings_of([*rows, talk("Hi"), talk("Why?", "And?"), talk("Why?", "So?")])
    assert len(hold_out(rows, 0.1, greetings)) == 10
    assert identity(talk("hi", "Question 1", "More"), greetings) == identity(rows[1], greetings)
    assert identity(talk("Why?", "And?"), greetings) == identity(talk("Why?"))
    assert identity(talk("Hi"), greetings) == identity(talk("Hi"))


def test_duplicates_stay_on_one_side_and_the_choice_is_stable():
    rows = [chat(f"Question {index}", "a") for index in range(200)]
    held = hold_out(rows, 0.1)
    assert len(held) == 20 and hold_out([chat(f" question  {index}", "b") for index in range(200)] + rows, 0.1) == held
    assert len(hold_out(rows[:180], 0.1) - held) <= 2
    assert hold_out(rows[:29], 0.1) == set() and identity(rows[0]) != identity(rows[1])


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("label", True, False),
        ("Thumbs", "up", "👎"),
        ("is_correct", "Yes", "no"),
        ("weight", 1, 0),
        ("skip", "", "TRUE"),
        ("rejected", False, True),
        ("kto_tag", True, False),
        ("feedback", "Approved", "Rejected"),
    ],
)
def test_an_answer_that_is_marked_as_bad_is_left_out(read, key, good, bad):
    rows = [chat("a", "b") | {key: good}, chat("c", "BAD") | {key: bad}, chat("d", "BAD") | {"metadata": {key: bad}}]
    for dataset in (
        read("a.jsonl", "\n".join(map(json.dumps, rows))),
        read("a.csv", f"q,a,{key}\na,b,{good}\nc,BAD,{bad}"),
    ):
        assert examples(dataset) == [chat("a", "b")] and "marked as not to be learned (line" in dataset.notes[0]


@pytest.mark.parametrize("mark", [{"train": False}, {"weight": 0}, {"masked": True}, {"loss": False}, {"loss_mask": 0}])
def test_a_turn_that_is_marked_is_only_context(read, mark):
    given, expected = chat("a", "BAD", "b", "good", "c", "BAD"), chat("a", "BAD", "b", "good")
    for index in (1, 5):
        given["messages"][index] |= mark
    expected["messages"][1]["weight"] = 0
    assert examples(read("a.json", json.dumps(given))) == [expected]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("rating", "1"), ("label", "billing"), ("weight", "-2"), ("train_on_this", "false")],
        *[("status", "Rejected"), ("QA review", "wrong"), ("reaction", "👎")],
    ],
)
def test_a_mark_that_is_not_understood_is_refused_by_name(read, key, value):
    with pytest.raises(InvalidRequest, match=f"line 2, '{key}' is '{value}'.*--ignore-column"):
        read("a.csv", f"question,answer,{key}\na,b,{value}\n")
    assert examples(read("a.csv", ignore_columns=[key.upper()])) == [chat("a", "b")]


def test_spreadsheet_errors_and_pictures_are_never_learned(read):
    assert read("a.csv", "q,a\na,#1 is best\nb,#N/A\n#REF!,c\nd,#DIV/0!").complaints() == [
        f"line {line}: its {where}, a spreadsheet's error"
        for line, where in enumerate(["a is #N/A", "q is #REF!", "a is #DIV/0!"], 3)
    ]
    rows = [chat("Is <image> a tag?", "Yes"), chat("<image>What?", "b"), chat("What?", "b") | {"images": ["1.jpg"]}]
    dataset = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(number, "picture" in reason) for number, reason in dataset.rejects] == [(2, True), (3, True)]


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1250", "Czy macie dętki?", "Tak, są na półce."),
        ("cp1250", "Kdy máte otevřeno?", "Každý den od devíti."),
        ("cp1254", "Kaçta açıyorsunuz?", "Saat dokuzda açığız."),  # noqa: RUF001
        ("cp1252", "Wie groß ist die Tür?", "Größe fünf, für 5 €."),
        ("cp1251", "Когда вы открыты?", "Каждый день."),
        ("gbk", "你们几点开门", "九点开门。"),
        ("utf-8", "What is ~{ab~} or +AGE-?", "\x1b[31mRed\x01\x02\x03"),
    ],
)
def test_a_table_in_any_usual_encoding(read, encoding, question, answer):
    assert examples(read("a.csv", f"question;answer\n{question};{answer}\n".encode(encoding))) == [
        chat(question, answer)
    ]


_POOLS = []  # which must outlive what they gave out


@pytest.mark.parametrize("shape", ["column", "list", "prefixes", "nulls"])
def test_a_small_parquet_file_that_unfolds_is_refused_without_unfolding(tmp_path, shape):
    import pyarrow.parquet

    options = {"store_schema": False, "compression": "zstd"}
    values = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * 2**20])
    if shape == "list":
        values = pyarrow.ListArray.from_arrays(
            [0, 1998, 1999, 2000], pyarrow.StructArray.from_arrays([values], ["content"])
        )
    elif shape == "prefixes":
        values = pyarrow.chunked_array([pyarrow.array(["a" * 2**20] * 10)] * 60)
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif shape == "nulls":
        values = pyarrow.chunked_array(
            [pyarrow.ListArray.from_arrays([0, 10**6], pyarrow.nulls(10**6, pyarrow.int8()))] * 70
        )
    pyarrow.parquet.write_table(pyarrow.table({"text": values}), path := tmp_path / "a.parquet", **options)
    pool, usual = pyarrow.proxy_memory_pool(pyarrow.default_memory_pool()), pyarrow.default_memory_pool()
    pyarrow.set_memory_pool(pool)
    _POOLS.append(pool)
    try:
        with pytest.raises(InvalidRequest, match="holds at least"):
            read_dataset(path, Options(), path.name)
    finally:
        pyarrow.set_memory_pool(usual)
    assert path.stat().st_size < 20_000 and pool.max_memory() < 2**28
