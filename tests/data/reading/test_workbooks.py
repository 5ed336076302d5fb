"""Excel's workbooks."""

import datetime
import re
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font

from shardtune.config.options import Options
from shardtune.data.sources import find_source
from shardtune.errors import UserError
from tests.support.chats import prepare, trained

HEADER = ["question", "answer"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, folder):
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def rows(name, evaluation=False):
    return [row for _, row in find_source(str(name), Options(), evaluation).rows()]


def test_a_sheet_with_a_title_gaps_and_distant_formatting(llama, tmp_path):
    table = [
        ["Export, May"],
        [],
        [None, "Question", "Answer"],
        [None, "Code?", "007"],
        [],
        [None, "Two?", "a_x000D_\nb"],
    ]
    book = workbook(Empty=[], Rows=table)
    book["Rows"]["XFD1048576"].font = Font(bold=True)
    assert trained(prepare(llama, dataset=saved(book, tmp_path))) == ["007<|im_end|>", "a\nb<|im_end|>"]


def test_cells_are_read_as_they_are_shown(tmp_path):
    cases = [
        (42, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (1.1, "0.00", "1.10"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (0.155, "0.0%", "15.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 2, 1), "mm-dd-yy", "2024-02-01"),
        (datetime.time(7, 30), "h:mm:ss", "07:30:00"),
    ]
    book = workbook(Rows=[HEADER, *(["Which?", value] for value, _, _ in cases)])
    for number, (_, number_format, _) in enumerate(cases, 2):
        book["Rows"].cell(number, 2).number_format = number_format
    assert [row["answer"] for row in rows(saved(book, tmp_path))] == [shown for _, _, shown in cases]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = workbook(Rows=[["system", *HEADER], ["Be brief.", "a", "b"], [None, "c", "d"], [None, "e", "f"]])
    book["Rows"].merge_cells("A2:A3")
    assert [row["system"] for row in rows(saved(book, tmp_path))] == ["Be brief.", "Be brief.", None]


def test_a_formula_gives_its_result_or_is_refused(tmp_path):
    path = saved(workbook(Rows=[HEADER, ["Sum?", "=1+2"]]), tmp_path)
    with pytest.raises(UserError, match="sheet 'Rows' cell B2 is a formula that was never calculated"):
        rows(path)
    with zipfile.ZipFile(path) as before, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as after:
        for name in before.namelist():
            after.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>3</v>", before.read(name)))
    assert rows(tmp_path / "b.xlsx")[0]["answer"] == "3"

    book = openpyxl.load_workbook(path)
    book["Rows"]["B2"].data_type = "s"
    assert rows(saved(book, tmp_path))[0]["answer"] == "=1+2"
    with pytest.raises(UserError, match="cell B2 holds the error '#REF!'"):
        rows(saved(workbook(Rows=[HEADER, ["Sum?", "#REF!"]]), tmp_path))


def test_one_of_several_sheets_is_named_or_is_a_split(tmp_path):
    path = saved(workbook(**{name: [HEADER, ["Which?", name]] for name in ("May 2024", "June")}), tmp_path)
    with pytest.raises(UserError, match="has the sheets 'May 2024', 'June'") as refusal:
        rows(path)
    assert rows(str(refusal.value).split("'")[-2])[0]["answer"] == "May 2024"
    with pytest.raises(UserError, match="has the sheets"):
        rows(f"{path}:July")

    saved(workbook(**{name: [HEADER, ["Which?", name]] for name in ("Test", "Train")}), tmp_path)
    assert [rows(path, evaluation)[0]["answer"] for evaluation in (False, True)] == ["Train", "Test"]


def test_a_sheet_of_notes_is_named_and_left_out(tmp_path, capsys):
    book = workbook(About=[["Exported in May."], ["Do not edit."]], Rows=[HEADER, ["Which?", "This."]])
    assert rows(saved(book, tmp_path)) == [{"question": "Which?", "answer": "This."}]
    assert "left out, as hidden or not a table: 'About'" in capsys.readouterr().err
