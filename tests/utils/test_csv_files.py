import codecs
from pathlib import Path

from nin_keras.utils.csv_files import write_csv, write_editable_csv
from tests.helpers import read_csv


def test_write_csv_adds_byte_order_mark_only_for_non_ascii_text(tmp_path):
    write_csv(tmp_path / "a.csv", [{"label": "cat"}], ["label"])
    assert (tmp_path / "a.csv").read_bytes() == b"label\r\ncat\r\n"
    write_csv(tmp_path / "a.csv", [{"label": "cat"}, {"label": "猫"}], ["label"])
    assert (tmp_path / "a.csv").read_bytes() == codecs.BOM_UTF8 + "label\r\ncat\r\n猫\r\n".encode()


def test_write_csv_uses_another_name_while_file_is_locked(tmp_path, monkeypatch, capsys):
    def replace_unless_locked(source, target):
        if target.name == "history.csv":
            raise PermissionError(13, "Access is denied")
        source.rename(target)

    write_csv(tmp_path / "history.csv", [{"epoch": 1}], ["epoch"])
    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    write_csv(tmp_path / "history.csv", iter([{"epoch": 2}]), ["epoch"])
    tables = {path.name: read_csv(path) for path in tmp_path.iterdir()}
    assert tables == {"history.csv": [{"epoch": "1"}], "history.new.csv": [{"epoch": "2"}]}
    assert "history.new.csv" in capsys.readouterr().err


def test_write_editable_csv_backs_up_only_edited_files(tmp_path):
    path, edits = tmp_path / "predictions.csv", ["label,verdict\ncat,checked\n", "label\ndog\n"]
    for edit in edits:
        for _ in range(2):
            write_editable_csv(path, [{"label": "cat"}], ["label"])
        path.write_text(edit)
    write_editable_csv(path, [{"label": "cow"}], ["label"])
    assert [backup.read_text() for backup in sorted(tmp_path.glob("predictions.backup-*.csv"))] == edits
    assert read_csv(path) == [{"label": "cow"}]
