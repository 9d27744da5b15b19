from html.parser import HTMLParser

import numpy as np

from nin_keras import train
from nin_keras.report.charts import plot_learning_curve
from tests.helpers import FAST_SETTINGS, make_square_images, read_csv, write_image_directory

UNSAFE_CLASS_NAMES = ["<img src=x onerror=alert(1)>", '=1+1 "$a_$"', "{{ 7*7 }} 猫"]


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_names(tmp_path):
    x, _ = make_square_images(60)
    data_directory = write_image_directory(tmp_path / "images", x, np.arange(60) // 20, UNSAFE_CLASS_NAMES)
    (data_directory / UNSAFE_CLASS_NAMES[1] / "<b>corrupt.jpg").write_bytes(b"junk")
    run = train(data_directory, tmp_path / "run", **FAST_SETTINGS)
    page = PageParser(run.path / "report.html")
    assert all(name in page.text for name in (*UNSAFE_CLASS_NAMES, "<b>corrupt.jpg"))
    assert str(tmp_path) not in page.text
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    image_urls = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    misclassification_count = round(12 * (1 - run.accuracy))
    card_count = misclassification_count + len(read_csv(run.path / "suspects.csv"))
    assert misclassification_count and len(image_urls) == 3 + 2 * card_count
    assert all(url.startswith("data:image/") for url in image_urls)
    cell_titles = [attributes["title"] for _, attributes in page.tags if "title" in attributes]
    assert sum(int(title.rsplit(": ", 1)[1]) for title in cell_titles) == 12
    assert read_csv(run.path / "audit.csv")[0]["name"] == f"'{UNSAFE_CLASS_NAMES[1]}/<b>corrupt.jpg"


def test_plot_learning_curve_scales_short_stage_by_image_count():
    stages = [("block_1", 10), ("block_2", 10), ("fine-tune", 100), ("fine-tune", 100)]
    history = [{"stage": name, "images": image_count, "loss": 1} for name, image_count in stages]
    (axes,) = plot_learning_curve(history, "loss").axes
    np.testing.assert_allclose(np.concatenate([line.get_xdata() for line in axes.lines]), [0.1, 0.2, 1.2, 2.2])
