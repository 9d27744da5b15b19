import json

import pytest

from nin_keras import NINError, inspect
from tests.data.listing_helpers import PETS, format_table, inspect_suggested_commands, read_labels, write_files


def write_grocery_store(root):
    products = ["Fruit/Apple/Gala", "Fruit/Apple/Fuji", "Fruit/Kiwi", "Milk/Whole milk"]
    list_files = {}
    for split in ("train", "val", "test"):
        rows = [
            (f"{split}/{path}/{index}.jpg", class_id, max(0, class_id - 1))
            for class_id, path in enumerate(products)
            for index in range(2)
        ]
        write_files(root / "dataset", [file for file, *_ in rows])
        list_files[f"{split}.txt"] = "".join(f"{file}, {fine}, {coarse}\n" for file, fine, coarse in rows)
    header = "Class Name,Class ID,Coarse Class Name,Coarse Class ID,Icon"
    names = [("Gala", 0, "Apple", 0), ("Fuji", 1, "Apple", 0), ("Kiwi", 2, "Kiwi", 1), ("Whole milk", 3, "Milk", 2)]
    write_files(root, [*(f"dataset/icons/{row[0]}.jpg" for row in names), "sample_images/a.jpg"])
    write_files(
        root / "dataset",
        {**list_files, "classes.csv": format_table(header, [(*row, f"icons/{row[0]}.jpg") for row in names])},
    )
    return root / "dataset"


def test_inspect_reads_nested_classes_by_depth_or_list_files(tmp_path, capsys):
    dataset = write_grocery_store(tmp_path)
    labels_by_depth = read_labels(dataset, label_depth=-1)
    assert labels_by_depth == read_labels(dataset, label_column="2", class_names="classes.csv")
    assert labels_by_depth == read_labels(dataset / "train.txt", label_column="2", class_names="classes.csv")
    assert labels_by_depth["val/Milk/Whole milk/1.jpg"] == "Whole milk"
    assert inspect(dataset, label_column="3", class_names="classes.csv")["class_names"] == ["Apple", "Kiwi", "Milk"]
    _, summaries = inspect_suggested_commands(dataset, capsys)
    assert [len(summary["class_names"]) for summary in summaries] == [4, 3, 2]
    assert all(summary["split_sizes"] == {"train": 8, "validation": 8, "test": 8} for summary in summaries)
    with pytest.raises(NINError, match=f"'dataset' is a split or has splits.*`nin train {dataset}`"):
        inspect(tmp_path)


def test_inspect_uses_top_level_and_warns_for_deeper_directories(tmp_path):
    write_files(tmp_path, [f"{label}/day{index % 3}/{file}" for index, (file, label) in enumerate(PETS.items())])
    assert inspect(tmp_path)["class_names"] == ["cat", "dog"]
    assert "--label-depth" in inspect(tmp_path)["notes"][0]
    assert inspect(tmp_path, label_depth=2)["class_names"] == ["day0", "day1", "day2"]


@pytest.mark.parametrize(
    ("first_label", "text", "expected"),
    [
        (0, "big cat\ndog, small\nfox\n", ["big cat", "dog, small", "fox"]),
        (1, "cat\r\ndog\r\nfox", ["cat", "dog", "fox"]),
        (1, "3 red fox\n1 cat\n2 dog\n4 owl", ["cat", "dog", "red fox"]),
        (0, "name,id\nfox,2\ncat,0\ndog,1", ["cat", "dog", "fox"]),
        (1, "ant\ncat\ndog\nfox\nowl", "not clear which line"),
        (0, "class_name\ncat\ndog\nfox", ["cat", "dog", "fox"]),
        (0, "cat\ndog", "has 2 lines"),
        (0, "cat\ncat\ndog", "Use unique names"),
    ],
)
def test_class_names_file_maps_numeric_labels_to_names(first_label, text, expected, tmp_path):
    write_files(
        tmp_path, {"names.txt": text, **{f"data/{first_label + index}/a.png": str(index) for index in range(3)}}
    )
    if isinstance(expected, str):
        with pytest.raises(NINError, match=expected):
            inspect(tmp_path / "data", class_names=tmp_path / "names.txt")
    else:
        assert inspect(tmp_path / "data", class_names=tmp_path / "names.txt")["class_names"] == expected


@pytest.mark.parametrize("line_format", ["{path}", "{stem}", "{path} {class_id}"])
def test_list_files_assign_splits_to_class_directories(line_format, tmp_path):
    paths = [f"{label}/my {file}" if "path" in line_format else f"{label}/{file}" for file, label in PETS.items()]
    lines = [line_format.format(path=path, stem=path[:-4], class_id=index % 2) for index, path in enumerate(paths)]
    write_files(tmp_path / "images", paths)
    summary = inspect(
        write_files(tmp_path, {"meta/train.txt": "\n".join(lines[:5]), "meta/test.txt": "\n".join(lines[6:])})
    )
    assert (summary["class_names"], summary["split_sizes"]) == (["cat", "dog"], {"train": 5, "test": 2})
    assert list(summary["skipped_files"]) == [f"images/{paths[5]}"]


@pytest.mark.parametrize(
    ("header", "get_cells", "class_names", "split_sizes"),
    [
        ("file,label,checked", lambda index: (index % 2, index // 4), ["0", "1"], {"train": 8}),
        ("file,label,is_valid", lambda index: (index % 2, index > 4), ["0", "1"], {"train": 5, "validation": 3}),
        ("file,label,set", lambda index: (index % 2, "AB"[index // 4]), ["0", "1"], {"train": 8}),
        ("file,label,class_name", lambda index: (index % 2, "ab"[index % 2]), ["a", "b"], {"train": 8}),
        (",cat,dog", lambda index: (index % 2, 1 - index % 2), ["cat", "dog"], {"train": 8}),
        ("file,Unlabeled,a,b", lambda index: (index > 5, index < 3, 3 <= index <= 5), ["a", "b"], {"train": 6}),
    ],
)
def test_inspect_assigns_column_roles_by_recognized_header(header, get_cells, class_names, split_sizes, tmp_path):
    rows = [(file, *get_cells(index)) for index, file in enumerate(PETS)]
    summary = inspect(write_files(write_files(tmp_path, list(PETS)), {"a.csv": format_table(header, rows)}))
    assert (summary["class_names"], summary["split_sizes"]) == (class_names, split_sizes)


def test_inspect_does_not_use_row_numbers_as_file_names(tmp_path, capsys):
    rows = [(7 - index, PETS[f"{7 - index}.png"], index) for index in range(8)]
    write_files(write_files(tmp_path, list(PETS)), {"labels.csv": format_table("id,label,row", rows)})
    assert read_labels(tmp_path) == PETS
    (tmp_path / "labels.csv").write_text(format_table("shot,label,row", rows))
    _, summaries = inspect_suggested_commands(tmp_path, capsys)
    assert [summary["tables"][0]["file_column"] for summary in summaries] == ["shot", "row"]


def test_inspect_rejects_other_value_in_binary_column(tmp_path):
    rows = [(file, index % 2, index // 4, index % 3 - 1) for index, file in enumerate(PETS)]
    write_files(write_files(tmp_path, list(PETS)), {"labels.csv": format_table("file,a,b,c", rows)})
    for multi_label in (None, True):
        with pytest.raises(NINError, match="'-1' in a column of 0 and 1, 'c'"):
            inspect(tmp_path, multi_label=multi_label)
    assert inspect(tmp_path, label_column="a,b")["class_names"] == ["a", "b"]


def test_inspect_does_not_match_row_to_file_in_another_directory(tmp_path):
    rows = [(f"day{2 if file < '6' else 1}/{file}", label) for file, label in PETS.items()]
    write_files(write_files(tmp_path / "day2", list(PETS)).parent, {"labels.csv": format_table("file,label", rows)})
    assert inspect(tmp_path)["skipped_files"].keys() == {"day1/6.png", "day1/7.png", "day2/6.png", "day2/7.png"}


@pytest.mark.parametrize("label_header", ["label", "breed"])
def test_inspect_skips_test_table_without_label_column(label_header, tmp_path):
    write_files(tmp_path, [f"{'train' if file < '6' else 'test'}/{file}" for file in PETS])
    (tmp_path / "train.csv").write_text(format_table(f"id,{label_header}", [(index, index % 2) for index in range(6)]))
    (tmp_path / "test.csv").write_text(format_table("id,site", [(6, 0), (7, 1)]))
    assert inspect(tmp_path)["split_sizes"] == {"train": 6}


def test_inspect_suggests_command_per_table_when_tables_conflict(tmp_path, capsys):
    old_rows = [(file, "ab"[file < "4"]) for file in PETS]
    tables = {"labels.csv": format_table("file,label", PETS.items()), "old.csv": format_table("file,label", old_rows)}
    _, summaries = inspect_suggested_commands(write_files(write_files(tmp_path, list(PETS)), tables), capsys)
    assert [summary["class_names"] for summary in summaries] == [["cat", "dog"], ["a", "b"]]


def test_inspect_suggests_commands_for_ambiguous_table_with_class_directories(tmp_path, capsys):
    rows = [(f"p{index % 3}/{file}", label, "AB"[index // 4]) for index, (file, label) in enumerate(PETS.items())]
    write_files(
        write_files(tmp_path, [row[0] for row in rows]), {"sheet.csv": format_table("file,finding,scanner", rows)}
    )
    _, summaries = inspect_suggested_commands(tmp_path, capsys)
    assert [summary["class_names"] for summary in summaries] == [["cat", "dog"], ["A", "B"], ["p0", "p1", "p2"]]


def test_inspect_rejects_table_that_swaps_directory_classes(tmp_path):
    write_files(tmp_path, [f"{label}/{file}" for file, label in PETS.items()])
    (tmp_path / "a.csv").write_text(format_table("file,label", zip(PETS, ["dog", "cat"] * 4, strict=True)))
    with pytest.raises(NINError, match="give different classes"):
        inspect(tmp_path)


def test_inspect_ignores_unrelated_tables_with_numbered_images(tmp_path):
    write_files(tmp_path, [f"{label}/{index}.png" for label in ("cat", "dog ", "dog") for index in range(20)])
    unrelated_files = {
        "log.csv": "epoch,loss\n1,0.5\n2,0.4",
        "classes.csv": "id,name\n0,cat\n1,dog",
        "cat/study.json": '{"study": 4}',
    }
    assert inspect(write_files(tmp_path, unrelated_files))["class_counts"] == {"train": [20, 40]}


def test_metadata_file_overrides_subdirectories(tmp_path):
    expected = {f"batch{int(file < '4')}/{file}": label for file, label in PETS.items()}
    lines = (json.dumps({"file_name": file, "label": label}) for file, label in expected.items())
    assert (
        read_labels(write_files(write_files(tmp_path, list(expected)), {"metadata.jsonl": "\n".join(lines)}))
        == expected
    )


def test_inspect_does_not_infer_split_from_word_in_directory_name(tmp_path):
    rigs = ["line_1", "test_rig", "dev_board", "line_2/test"]
    write_files(tmp_path, [f"{rig}/{label}_{file}" for rig in rigs for file, label in PETS.items()])
    assert inspect(tmp_path, label_pattern="^([a-z]+)_")["split_sizes"] == {"train": 32}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (["JPEGImages/{}.jpg", "Annotations/{}.xml", "ImageSets/Main/train.txt"], "Pascal VOC annotations"),
        (["images/train/{}.jpg", "images/val/v{}.jpg", "labels/train/{}.txt"], "YOLO annotations"),
        (["train/images/{}.jpg", "valid/images/v{}.jpg", "train/labels/{}.txt"], "YOLO annotations"),
        (["train/{}.jpg", "valid/v{}.jpg", "train/_annotations.coco.json"], "COCO annotations"),
        (["training-images/{}.png", "mask-images/{}.png"], "masks"),
    ],
)
def test_inspect_reports_annotation_format_for_detection_dataset(files, kind, tmp_path):
    contents = {file.format(index): "0" if "mask" in file else "1 0 0 0 0" for file in files for index in range(4)}
    with pytest.raises(NINError, match=f"It has {kind}"):
        inspect(write_files(tmp_path, contents))


@pytest.mark.parametrize("name", ["{}.png", "IMG_{}.png", "{}00.png"])
def test_inspect_suggests_no_label_pattern_for_numbered_files(name, tmp_path):
    with pytest.raises(NINError, match=r"with --labels\.$"):
        inspect(write_files(tmp_path, [name.format(index) for index in range(10, 40)] + ["DSC_1.png", "DSC_2.png"]))


CLASS_PATHS = [f"{label}/{file}" for file, label in PETS.items()]
BATCH_PATHS = [f"day{int(file < '4')}/{file}" for file in PETS]
SPLIT_PATHS = [f"{split}/{path}" for split in ("train", "test") for path in CLASS_PATHS]
PET_ROWS = list(PETS.items())
UNAMBIGUOUS_LAYOUTS = {
    "a training row whose name only the test split has": (
        [*(f"train/{file}" for file in list(PETS)[:7]), *(f"test/{file}" for file in PETS)],
        {"train.csv": format_table("file,label", PET_ROWS)},
        {"train": [4, 3]},
    ),
    "one table for two split directories": (
        [f"{'train' if file < '6' else 'val'}/{file}" for file in PETS],
        {"train.csv": format_table("file,label", PET_ROWS)},
        {"train": [3, 3], "validation": [1, 1]},
    ),
    "another label header in each split": (
        list(PETS),
        {"train.csv": format_table("file,label", PET_ROWS[:6]), "val.csv": format_table("file,kind", PET_ROWS[6:])},
        {"train": [3, 3], "validation": [1, 1]},
    ),
    "lists and no header": (
        list(PETS),
        {"a.csv": "\n".join(f"{file},{label};pet" for file, label in PET_ROWS)},
        {"train": [4, 4, 8]},
    ),
    "a class named photo": (["a.png", "b.png"], {"a.csv": "a,photo\nb,drawing"}, {"train": [1, 1]}),
    "classes that end in test": ([f"{name}_test/day/{file}" for name in "ab" for file in PETS], {}, {"train": [8, 8]}),
    "small images of face masks": ({"with_mask/1.jpg": "a", "bare/1.jpg": "a large photo"}, {}, {"train": [1, 1]}),
    "a JSON object": (list(PETS), {"cocoa.json": json.dumps(PETS)}, {"train": [4, 4]}),
    "only a test list": (CLASS_PATHS, {"test.txt": "cat/0.png\ndog/1.png"}, {"train": [3, 3], "test": [1, 1]}),
    "another program's results": (CLASS_PATHS, {"test_results.csv": "file,prediction\n0.png,dog"}, {"train": [4, 4]}),
    "trainval": ([path.replace("train", "trainval") for path in SPLIT_PATHS], {}, {"train": [4, 4], "test": [4, 4]}),
    "metadata for one split": (
        SPLIT_PATHS,
        {"train/metadata.csv": format_table("file_name,label", zip(CLASS_PATHS, PETS.values(), strict=True))},
        {"train": [4, 4], "test": [4, 4]},
    ),
    "a credit for each image": (
        [f"{label}/{label}{index}.jpg" for label in ("cat", "dog") for index in range(15)],
        {
            "credits.txt": "\n".join(
                f"{kind}{index}.jpg @{kind}{index}" for kind in ("cat", "dog") for index in range(15)
            )
        },
        {"train": [15, 15]},
    ),
    "a table of class names": (
        [f"{label}/{file}" for label in "01" for file in PETS],
        {"labels.csv": "id,label\n0,cat\n1,dog"},
        {"train": [8, 8]},
    ),
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_LAYOUTS)
def test_inspect_reads_unambiguous_layout_without_options(name, tmp_path):
    images, tables, expected = UNAMBIGUOUS_LAYOUTS[name]
    assert inspect(write_files(write_files(tmp_path, images), tables))["class_counts"] == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (BATCH_PATHS, {"labels.csv": format_table("file,label", PET_ROWS).replace("png", "jpg")}, "another extension"),
        (BATCH_PATHS, {"a.csv": format_table("file,label", PET_ROWS).replace("4.png,", '4.png,"')}, "is not closed"),
        ([path.replace("train", "images") for path in SPLIT_PATHS], {}, "'test' is a split"),
        (list(PETS), {"a.csv": "file,gun,target,vest\n0.png,1,0,0\n1.png,0,1,0\n2.png,0,0,1"}, "gun,target,vest`"),
        (list(PETS), {"labels.csv": "file,kind\n0.png,cat", "web.csv": "file,category\n0.png,free"}, "disagree"),
    ],
)
def test_inspect_rejects_ambiguous_layout(images, tables, message, tmp_path):
    with pytest.raises(NINError, match=message):
        inspect(write_files(write_files(tmp_path, images), tables))


def test_label_column_overrides_recognized_header(tmp_path):
    rows = [(file, index % 2) for index, file in enumerate(PETS)]
    write_files(write_files(tmp_path, list(PETS)), {"a.csv": format_table("file,is_valid", rows)})
    assert inspect(tmp_path, label_column="is_valid")["class_counts"] == {"train": [4, 4]}
