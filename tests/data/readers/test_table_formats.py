import json

import openpyxl
import pytest
import xlwt
from odf import opendocument, table, text

from nin_keras import NINError, inspect
from tests.data.listing_helpers import PETS, format_table, inspect_suggested_commands, read_labels, write_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("names", [("año", "niño"), ("Größe", "Café"), ("£5", "maçã")])
def test_text_table_preserves_accents_in_excel_encodings(encoding, names, tmp_path):
    expected = {file: names[index % 2] for index, file in enumerate(PETS)}
    write_files(
        write_files(tmp_path, list(PETS)), {"a.csv": format_table("file,label", expected.items()).encode(encoding)}
    )
    assert read_labels(tmp_path) == expected


def test_text_table_decodes_as_utf_8_for_short_labels(tmp_path):
    expected = {file: "猫狗"[index % 2] for index, file in enumerate(PETS)}
    write_files(write_files(tmp_path, list(PETS)), {"labels.csv": format_table("file,label", expected.items())})
    assert read_labels(tmp_path) == expected


def write_workbook(path, sheets):
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
    elif path.suffix == ".xls":
        workbook = xlwt.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.add_sheet(name)
            for row_index, row in enumerate(rows):
                for column, cell in enumerate(row):
                    sheet.write(row_index, column, cell)
    else:
        workbook = opendocument.OpenDocumentSpreadsheet()
        for name, rows in sheets.items():
            workbook.spreadsheet.addElement(sheet := table.Table(name=name))
            for row in rows:
                sheet.addElement(table_row := table.TableRow())
                for cell in row:
                    table_row.addElement(table_cell := table.TableCell(valuetype="string"))
                    table_cell.addElement(text.P(text=str(cell)))
    workbook.save(str(path))


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_workbook_provides_labels_from_sheet_that_lists_images(suffix, tmp_path):
    rows = [["Week 3"], [], ["ID", "Grade"], *([index, index % 2 + 1] for index in range(8))]
    write_workbook(
        write_files(tmp_path, [*PETS, "~$grades.xlsx"]) / f"grades{suffix}", {"About": [["Hi"]], "Data": rows}
    )
    assert read_labels(tmp_path) == {f"{index}.png": str(index % 2 + 1) for index in range(8)}


def test_workbook_applies_merged_cell_to_all_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("file", "label"), ("a.png", "cat"), ("b.png",), ("c.png", "dog")]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(write_files(tmp_path, ["a.png", "b.png", "c.png"]) / "labels.xlsx")
    assert read_labels(tmp_path) == {"a.png": "cat", "b.png": "cat", "c.png": "dog"}


def test_inspect_suggests_command_per_sheet_when_sheets_conflict(tmp_path, capsys):
    sheets = {
        "Old": [["file", "label"], *([file, file[0]] for file in PETS)],
        "New": [["file", "label"], *PETS.items()],
    }
    write_workbook(write_files(tmp_path, list(PETS)) / "labels.xlsx", sheets)
    _, summaries = inspect_suggested_commands(tmp_path, capsys)
    assert [len(summary["class_names"]) for summary in summaries] == [8, 2]


TAGS = {"a.png": ["cat"], "b.png": ["cat", "dog"], "c.png": ["dog"], "d.png": ["cat", "dog"]}


def build_label_studio_task(file, labels):
    region = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": labels}}
    cancelled = {"was_cancelled": True, "result": []}
    prediction = {"result": [{**region, "value": {"choices": ["bird"]}}]}
    data = {"image": f"/data/upload/3/0a1b2c3d-{file}"}
    return {"id": 1, "data": data, "annotations": [cancelled, {"result": [region]}], "predictions": [prediction]}


def format_label_studio_choice(labels):
    return labels[0] if len(labels) == 1 else '"' + json.dumps({"choices": labels}).replace('"', '""') + '"'


EXPORTS = {
    "label_studio.json": json.dumps([build_label_studio_task(*item) for item in TAGS.items()]),
    "label_studio.csv": format_table(
        "annotation_id,annotator,choice,id,image,lead_time",
        [
            (7, 1, format_label_studio_choice(tags), 7, f"/data/local-files/?d=set/{file}", 2.5)
            for file, tags in TAGS.items()
        ],
    ),
    "makesense.csv": "\n".join(f'{file},"[{",".join(tags)}]"' for file, tags in TAGS.items()),
    "makesense.json": json.dumps([{"image": file, "annotations": tags} for file, tags in TAGS.items()]),
    "numpy.csv": "file,tags\n" + "\n".join(f"{file},{str(tags).replace(',', '')}" for file, tags in TAGS.items()),
    "metadata.jsonl": "\n".join(json.dumps({"file_name": file, "labels": tags}) for file, tags in TAGS.items()),
    "default.txt": "\n".join(" ".join([file[0], *tags]) for file, tags in TAGS.items()),
    "annotations.xml": "<annotations>{}</annotations>".format(
        "".join(
            f'<image name="{file}" subset="default">{"".join(f"<tag label={tag!r}/>" for tag in tags)}</image>'
            for file, tags in TAGS.items()
        )
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_build_manifest_reads_tags_from_labeling_tool_export(name, tmp_path):
    assert read_labels(write_files(write_files(tmp_path, list(TAGS)), {name: EXPORTS[name]})) == TAGS


def test_label_column_accepts_integer_lists_and_rejects_one_hot_vectors(tmp_path):
    write_files(tmp_path, list(TAGS))
    (tmp_path / "a.csv").write_text('file,labels\na.png,[0]\nb.png,"[0, 1]"\nc.png,[1]\nd.png,"[1, 0]"')
    assert list(read_labels(tmp_path).values()) == [["0"], ["0", "1"], ["1"], ["0", "1"]]
    (tmp_path / "a.csv").write_text('file,labels\na.png,"[0, 1, 0]"\nb.png,"[1, 0, 0]"')
    with pytest.raises(NINError, match="vectors of 0 and 1"):
        inspect(tmp_path)


def test_inspect_merges_or_skips_cvat_copies_in_multiple_class_directories(tmp_path, capsys):
    files = {f"{tag}/{tag}_{file}": file for file, tags in TAGS.items() for tag in tags} | {"no_label/e.png": "e"}
    _, (merged, skipped) = inspect_suggested_commands(write_files(tmp_path, files), capsys)
    assert (merged["class_counts"], merged["split_sizes"]) == ({"train": [3, 3]}, {"train": 5})
    assert len(skipped["skipped_files"]) == 4
