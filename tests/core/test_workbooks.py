"""The expected texts are what LibreOffice shows, without the spaces that only align; a long number is kept whole."""

import datetime

import odfdo
import openpyxl
import pytest
import xlwt

from roundhouse.core.formats import tables
from roundhouse.core.formats.number_formats import shown
from roundhouse.core.formats.workbooks import workbook

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
CELLS = [
    (4.5, '"$"#,##0.00', "$4.50"),
    (-4.5, "$0.00", "-$4.50"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (4.5, "[$USD] 0.00", "USD 4.50"),
    (-1234567.891, ACCOUNTING, "$(1,234,567.89)"),
    (0, ACCOUNTING, "$-"),
    (-4.5, "#,##0.00;[Red]-#,##0.00", "-4.50"),
    (-0.001, "0.00", "0.00"),
    (7, "000", "007"),
    (0.125, "0.0%", "12.5%"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (0.999, "0.00", "1.00"),
    (0.5, "#.##", ".5"),
    (1500000, '0.0,,"M"', "1.5M"),
    (123456789012345, "General", "123456789012345"),
    (4006381333931000.0, "General", "4006381333931000"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (12, 'General" kg"', "12 kg"),
    (12, "@", "12"),
    (5551234567, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(555) 123-4567"),
    (12345.678, "0.00E+00", "1.23E+04"),
    (0.0009999, "0.0E+0", "1.0E-3"),
    (1.75, "# ?/?", "1 3/4"),
    (45366, "dd/mm/yyyy", "15/03/2024"),
    (45366, "d-mmm-yy", "15-Mar-24"),
    (45366, "[$-409]dddd\\,\\ mmmm d, yyyy;@", "Friday, March 15, 2024"),
    (45366.375, "yyyy\\-mm\\-dd hh:mm", "2024-03-15 09:00"),
    (0.5625, "h:mm AM/PM", "1:30 PM"),
    (1.5, "[h]:mm:ss", "36:00:00"),
    (83.25 / 86400, "mm:ss.00", "01:23.25"),
]
EXPECTED = [[text] for *_, text in CELLS]


def cells_of(path):
    with path.open("rb") as file, workbook(file, tables.kind_of(file), lambda _: None) as sheets:
        [rows] = sheets.values()
        return [(number, list(cells)) for number, cells in rows()]


@pytest.mark.parametrize(("value", "form", "text"), CELLS)
def test_a_number_is_shown_by_its_format(value, form, text):
    assert shown(value, form) == text


def test_what_depends_on_the_country_or_cannot_be_shown():
    assert shown(45366, "mm-dd-yy") == shown(43904, "m/d/yy", since_1904=True) == "2024-03-15"
    assert (shown(1e20, "yyyy"), shown(3, "E+0"), shown(float("inf"), "0.0")) == ("100000000000000000000", "3", "INF")


def test_xlsx_and_xls(tmp_path):
    new, old = openpyxl.Workbook(), xlwt.Workbook()
    sheet = old.add_sheet("Prices")
    for row, (value, form, _) in enumerate(CELLS):
        new.active.cell(row + 1, 1, value).number_format = form
        sheet.write(row, 0, value, xlwt.easyxf(num_format_str=form))
    for book, name in ((new, "a.xlsx"), (old, "a.xls")):
        book.save(tmp_path / name)
        assert cells_of(tmp_path / name) == list(enumerate(EXPECTED, 1))


def test_ods(tmp_path):
    document, table, row = odfdo.Document("spreadsheet"), odfdo.Table("Prices"), odfdo.Row()
    cells = [(4.5, "$4.50"), (4006381333931000, "4.00638E+15"), (datetime.date(2024, 3, 15), "15.03.24"), ("a", "a")]
    for value, text in cells:
        row.append_cell(odfdo.Cell(value, text=text, repeated=2 if value == "a" else None))
    row.append_cell(odfdo.Cell(repeated=16000))
    for each in (odfdo.Row(repeated=1000), row, odfdo.Row(repeated=1_000_000)):
        table.append_row(each)
    document.body.clear()
    document.body.append(table)
    document.save(tmp_path / "a.ods")
    assert cells_of(tmp_path / "a.ods") == [(1001, ["$4.50", "4006381333931000", "15.03.24", "a", "a"])]
