import numpy as np
import pytest
from PIL import Image

from nin_keras import NINError
from nin_keras.data.options import LabelOptions
from nin_keras.data.readers.label_lists import split_cells
from nin_keras.data.sources import build_manifest
from tests.data.listing_helpers import read_labels
from tests.helpers import make_square_images

LABELS = {f"{index}.png": label for index, label in enumerate(["007", "NA", "None", "big, red"] * 2)}


def format_label_table(separator=",", header=("file", "label"), format_name=str, end="\n"):
    rows = [header] if header else []
    rows += [(format_name(file), f'"{label}"' if separator in label else label) for file, label in LABELS.items()]
    return "".join(separator.join(row) + end for row in rows)


def format_one_hot_table(true_cell="1", false_cell="0"):
    class_names = sorted(set(LABELS.values()))
    rows = [["filename", *(f'"{name}"' for name in class_names)]]
    rows += [
        [file, *(true_cell if name == label else false_cell for name in class_names)] for file, label in LABELS.items()
    ]
    return "".join(", ".join(row) + "\n" for row in rows)


def write_dataset(root, text, table_name="train.csv", image_directory="images"):
    (root / image_directory).mkdir(parents=True, exist_ok=True)
    for file, pixels in zip(LABELS, make_square_images(8)[0], strict=True):
        Image.fromarray(pixels).save(root / image_directory / file)
    (root / table_name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def get_labels_by_file_name(manifest):
    return {
        name.split("/")[-1]: manifest.class_names[label]
        for name, label in zip(manifest.names, manifest.labels, strict=True)
    }


TABLE_VARIANTS = {
    "clean": format_label_table(),
    "semicolons": format_label_table(";"),
    "tabs": format_label_table("\t"),
    "Unicode text": format_label_table("\t", end="\r\n").encode("utf-16"),
    "Windows": "\ufeff" + format_label_table(end="\r\n"),
    "spaces": format_label_table(" , ").replace("big, red", '"big, red"').replace('red" ', 'red"'),
    "empty rows and columns": format_label_table(end=",,\n,,\n\n"),
    "title": "Shift of 3 May\nMade by,the camera\n\n" + format_label_table(),
    "no header": format_label_table(header=None),
    "letter case": format_label_table(header=("FILE", "Label"), format_name=str.upper),
    "no extension": format_label_table(header=("id", "breed"), format_name=lambda file: file[:-4]),
    "directories": format_label_table(format_name=lambda file: f"C:\\Users\\me\\images\\{file}"),
    "row numbers": "".join(
        f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(format_label_table().splitlines())
    ),
    "two concatenated tables": format_label_table() + format_label_table(),
    "one-hot": format_one_hot_table(),
    "units and a total": format_one_hot_table().replace("\n", "\n-,-,-,-,-\n", 1) + "Total,2,2,2,2\n",
    "one-hot and a note": format_one_hot_table("1.0E0").replace("\n", ",seen\n").replace("seen", "note", 1),
    "true and false": format_one_hot_table("TRUE", "FALSE"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_build_manifest_reads_common_table_variants(variant, tmp_path):
    write_dataset(tmp_path, TABLE_VARIANTS[variant])
    assert (
        get_labels_by_file_name(build_manifest(tmp_path))
        == get_labels_by_file_name(build_manifest(tmp_path / "train.csv"))
        == LABELS
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_label_table().replace('"', ""), "Line 5 .* more cells"),
        (format_label_table() + "0.png,NA\n", "Line 10 .* lists 0.png again"),
        (format_label_table().replace("007", "1").replace("0.png,1", "0.png,1.0"), r"'1' and '1\.0'"),
        ("file,label,date\n0.png,,May\n1.png,,June", "has no labeled images"),
        (format_label_table().replace("1.png,NA", "1.png,na"), "'NA' and 'na'"),
        (format_one_hot_table().replace("0.png, 1, 0", "0.png, 1, 1"), "1 of 8 images several labels, such as 0.png"),
        (format_one_hot_table().replace("0.png, 1", "0.png, #N/A"), "Line 2 .* '#N/A' in a column of 0 and 1"),
        (format_label_table(header=("file", "kind"), end=",red\n"), "--label-column kind` or .*--label-column red`"),
        (
            format_label_table(header=("file", "label,split"), end=",some\n").replace("split,some", "split"),
            "the split 'some'",
        ),
    ],
)
def test_build_manifest_reports_cause_for_invalid_table(text, message, tmp_path):
    with pytest.raises(NINError, match=message):
        build_manifest(write_dataset(tmp_path, text))


@pytest.mark.parametrize("text", [format_label_table(), format_label_table(header=None), format_one_hot_table()])
def test_audit_lists_missing_first_file_and_file_without_row(text, tmp_path):
    (write_dataset(tmp_path, text) / "images/0.png").rename(tmp_path / "images/extra.png")
    manifest = build_manifest(tmp_path)
    assert get_labels_by_file_name(manifest) == {file: label for file, label in LABELS.items() if file != "0.png"}
    assert [entry.name for entry in manifest.audit] == ["0.png", "images/extra.png"]


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.csv"])
def test_build_manifest_reads_table_in_each_split_directory(name, tmp_path):
    for split in ("train", "valid"):
        write_dataset(tmp_path / split, format_one_hot_table(), name, ".")
    manifest = build_manifest(tmp_path)
    assert get_labels_by_file_name(manifest) == LABELS
    assert [len(indices) for indices in manifest.splits.values()] == [8, 8]


def test_build_manifest_skips_unlabeled_test_images_with_training_file_names(tmp_path):
    write_dataset(tmp_path, format_label_table(), "train.csv", "train_images")
    write_dataset(tmp_path, "file\n" + "\n".join(LABELS), "test.csv", "test_images")
    (tmp_path / "sample_submission.csv").write_text(format_label_table())
    manifest = build_manifest(tmp_path)
    assert list(manifest.splits) == ["train"]
    assert all(name.startswith("train_images/") for name in manifest.names)


def test_build_manifest_reads_split_and_group_columns(tmp_path):
    rows = [f"{index}.png,{'ab'[index % 2]},{'TEST' if index > 5 else 'train'},p{index // 2}" for index in range(8)]
    manifest = build_manifest(
        write_dataset(tmp_path, "\n".join(["file,kind,part,patient", *rows])), LabelOptions(group_column="Patient")
    )
    assert manifest.splits["test"].tolist() == [6, 7]
    assert np.unique(manifest.user_group_ids, return_counts=True)[1].tolist() == [2] * 4


def test_build_manifest_suggests_commands_when_directories_and_table_conflict(tmp_path):
    (write_dataset(tmp_path, format_label_table(), "labels.csv", "monday") / "tuesday").mkdir()
    (tmp_path / "monday/0.png").rename(tmp_path / "tuesday/0.png")
    with pytest.raises(NINError, match=r"--labels labels\.csv.*--label-depth 1"):
        build_manifest(tmp_path)
    assert get_labels_by_file_name(build_manifest(tmp_path, LabelOptions(labels="labels.csv"))) == LABELS
    assert build_manifest(tmp_path, LabelOptions(exclude=["labels.csv"])).class_names == ["monday", "tuesday"]


def test_build_manifest_does_not_infer_split_from_root_directory_name(tmp_path):
    assert list(
        build_manifest(write_dataset(tmp_path / "my_test_shots", format_label_table(), "labels.csv")).splits
    ) == ["train"]


LABEL_LISTS = [["hard hat", "vest"], ["vest"], [], ["boots", "hard hat", "vest"]] * 2
LABEL_LISTS[5] = ["boots"]


def format_multi_label_table(format_cell):
    return "file,labels\n" + "".join(
        f'{index}.png,"{format_cell(labels)}"\n' for index, labels in enumerate(LABEL_LISTS)
    )


MULTI_LABEL_VARIANTS = {
    f"separated by {separator!r}": format_multi_label_table(separator.join) for separator in (";", "; ", "|", ",", ", ")
}
MULTI_LABEL_VARIANTS["as pandas saves lists"] = format_multi_label_table(str)
MULTI_LABEL_VARIANTS["multi-hot"] = "file, boots, hard hat, vest\n" + "".join(
    f"{index}.png, {'boots' in labels:d}, {'hard hat' in labels:d}, {'vest' in labels:d}\n"
    for index, labels in enumerate(LABEL_LISTS)
)
MULTI_LABEL_VARIANTS["one line per label"] = "file,label\n" + "".join(
    f"{index}.png,{label}\n" for index, labels in enumerate(LABEL_LISTS) for label in labels or [""]
)


@pytest.mark.parametrize("variant", MULTI_LABEL_VARIANTS)
def test_build_manifest_reads_common_multi_label_variants(variant, tmp_path):
    multi_label = True if variant == "one line per label" else None
    assert (
        list(read_labels(write_dataset(tmp_path, MULTI_LABEL_VARIANTS[variant]), multi_label=multi_label).values())
        == LABEL_LISTS
    )


@pytest.mark.parametrize(
    ("cells", "are_lists"),
    [
        ("scab/rust/scab rust/healthy", True),
        ("helmet/no helmet/vest/no vest", False),
        ("dog/hot dog/cat/sea lion/lion", False),
        ("red circle/red square/blue circle/blue square/green circle/green square", False),
        ("Smith, John/Smith, Jane/Doe, Jane/Cher", False),
        ("crane/crane, bird/tench, Tinca tinca", False),
        ("a;b/c;d", False),
    ],
)
def test_split_cells_distinguishes_lists_from_names_with_separators(cells, are_lists):
    assert (max(map(len, split_cells(cells.split("/"), None, "labels.csv").values())) > 1) == are_lists


def test_split_cells_requires_multi_label_for_ambiguous_words():
    cells = ["haze primary", "primary", "clear primary water", "clear", "clear primary", "haze water"]
    with pytest.raises(NINError, match=r"'clear primary water' in a\.csv may be one name or a list"):
        split_cells(cells, None, "a.csv")
    assert split_cells(cells, True, "a.csv")["haze water"] == ("haze", "water")


def test_build_manifest_keeps_multi_word_headers_and_skips_unlabeled_split(tmp_path):
    lines = [f"{index}.png,train,{index % 2},{index // 2 % 2},{index // 4}" for index in range(6)] + [
        "6.png,test,,,",
        "7.png,test,0,0,0",
    ]
    manifest = build_manifest(write_dataset(tmp_path, "\n".join(["file,split,hot,dog,hot dog", *lines])))
    assert manifest.class_names == ["dog", "hot", "hot dog"]
    assert manifest.labels.sum(axis=1).tolist() == [0, 1, 1, 2, 1, 2]


def test_split_cells_finds_separator_when_name_contains_another(tmp_path):
    label_lists = split_cells({"R&amp;D", "vest", "boots", "vest|boots", "R&amp;D|vest"}, None, tmp_path)
    assert label_lists["R&amp;D|vest"] == ("R&amp;D", "vest")


def test_build_manifest_rejects_table_larger_than_free_memory(tmp_path, monkeypatch):
    (tmp_path / "labels.csv").write_text("file,label\n" + "0.png,cat\n" * 1000)
    monkeypatch.setattr("nin_keras.utils.memory.get_free_memory", lambda: 100_000)
    with pytest.raises(NINError, match=r"Reading .*labels\.csv needs about"):
        build_manifest(tmp_path / "labels.csv")
