"""Parsing a table's label cells, which may be lists such as `helmet;vest` or single names such as `Smith, John`."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from nin_keras.data.options import AmbiguousData
from nin_keras.errors import NINError

SEPARATORS = ";|,"
QUOTED_TEXT = re.compile(r"""(["'])(.*?)\1""")
LabelLists = dict[str, tuple[str, ...]]  # for each distinct cell


def split_cells(cells: Collection[str], multi_label: bool | None, title: str) -> LabelLists:
    """Return the labels in each of `cells`. `title` names the table in messages.

    Without brackets or `multi_label`, the cells are lists only if their items occur in different combinations.
    """
    single_labels: LabelLists = {cell: (cell,) for cell in cells}
    # Label Studio writes a single choice as plain text, so its JSON objects are mixed with plain cells.
    are_bracketed = all(cell.startswith("[") and cell.endswith("]") for cell in cells)
    if are_bracketed or any(cell.startswith('{"choices"') for cell in cells):
        label_lists = {cell: _parse_list(cell, are_bracketed, title) for cell in cells}
        if _are_binary_vectors(label_lists.values()):
            raise NINError(
                f"{title} has vectors of 0 and 1 in one column. Use a column for each class, or list the names."
            )
        if multi_label is False and any(len(labels) > 1 for labels in label_lists.values()):
            return single_labels
        return label_lists
    if multi_label is False:
        return single_labels
    # A separator character may be part of a name, so each is tried, from the one that gives the fewest distinct labels.
    separators = [separator for separator in SEPARATORS if any(separator in cell for cell in cells)]
    separators.sort(key=lambda separator: len({label.strip() for cell in cells for label in cell.split(separator)}))
    for separator in separators or [" "]:
        label_lists = {cell: _split_text(cell, separator) for cell in cells}
        are_lists = _are_lists(list(label_lists.values()), separator, bool(multi_label))
        if are_lists is None:
            longest_cell = max(sorted(cells), key=lambda cell: len(label_lists[cell]))
            raise AmbiguousData(
                f"Labels such as {longest_cell!r} in {title} may be one name or a list of several.",
                [{"multi_label": False}, {"multi_label": True}],
            )
        if are_lists:
            return label_lists
    return single_labels


def _split_text(text: str, separator: str | None) -> tuple[str, ...]:
    """Split `text` at `separator`, and return the items that are not empty after stripping whitespace."""
    return tuple(filter(None, map(str.strip, text.split(separator))))


def _are_binary_vectors(label_lists: Collection[tuple[str, ...]]) -> bool:
    """Return whether `label_lists` are vectors of 0 and 1 of one length, and at least one contains both values."""
    value_sets = {frozenset(labels) for labels in label_lists}
    is_binary = value_sets - {frozenset("0"), frozenset("1")} == {frozenset("01")}
    return is_binary and len(set(map(len, label_lists))) == 1


def _parse_list(cell: str, is_bracketed: bool, title: str) -> tuple[str, ...]:
    """Parse `cell` as a list that JSON, pandas, NumPy or makesense wrote, or as Label Studio's choices."""
    with suppress(ValueError):
        match json.loads(cell):
            case {"choices": list(items)} | list(items):
                if any(isinstance(item, list | dict) for item in items):
                    raise NINError(f"{title} has regions or nested lists where labels are expected: {cell[:80]}")
                return tuple(map(str, items))
    if not is_bracketed:
        return (cell,)
    starts_with_quote = cell[1:].lstrip().startswith(("'", '"'))
    if starts_with_quote and (quoted_items := QUOTED_TEXT.findall(cell)):
        return tuple(name for _, name in quoted_items)
    content = cell[1:-1]
    separator = None if re.fullmatch(r"[\d\s]*", content) else ","
    return _split_text(content, separator)


def _are_lists(label_lists: list[tuple[str, ...]], separator: str, multi_label: bool) -> bool | None:
    """Return whether the distinct cells that `separator` split into `label_lists` are lists, or None if ambiguous."""
    cell_counts = Counter(label for labels in label_lists for label in set(labels))
    standalone_labels = {labels[0] for labels in label_lists if len(labels) == 1}
    combinations = [labels for labels in label_lists if len(labels) > 1]
    labels_recombine = len(label_lists) > len(cell_counts)  # there are more distinct cells than labels
    lengths = set(map(len, label_lists))
    if all(map(standalone_labels.issuperset, combinations)):
        return True
    if separator in ";|":  # few names contain these
        return multi_label or any(cell_counts[label] > 1 for labels in combinations for label in labels)
    if separator == ",":
        return multi_label or (labels_recombine and len(lengths) > 1)
    # Many single names contain a space, and the words of names such as `rotten apple` recombine too.
    if multi_label or not labels_recombine or len(lengths) == 1 or max(lengths) < 3:
        return multi_label and labels_recombine
    return True if len(label_lists) > 3 * len(cell_counts) else None
