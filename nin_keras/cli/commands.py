"""One `run_NAME` function per command, which prints its result. Heavy modules are imported only where they are used."""

import json as json_module
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import nin_keras
from nin_keras.cli.predictions import PredictionPrinter
from nin_keras.errors import NINError
from nin_keras.utils.console import escape_control_characters, format_table, log_message
from nin_keras.utils.files import lock_directory
from nin_keras.utils.startup import import_keras_quietly

HELD_OUT_NOTES = {True: "", False: " The images were not held out.", None: " It is unknown whether they were held out."}


def run_train(coordinator: str | None, processes: int | None, process_id: int | None, **options: Any) -> None:
    import_keras_quietly()
    if (coordinator, processes, process_id) != (None, None, None):
        if coordinator is None or processes is None or process_id is None:
            raise NINError("Set --coordinator, --processes and --process-id together.")
        from nin_keras.training.devices import join_cluster

        join_cluster(coordinator, processes, process_id)
    run = nin_keras.train(**options)
    if run.finished:
        _print_run_result(run)


def _print_run_result(run: Any) -> None:
    print(f"{_format_run_scores(run)} Saved in {escape_control_characters(run.path)}; see report.html there.")


def _format_run_scores(run: Any) -> str:
    from nin_keras.tasks import get_task

    task = get_task(run.record["task"])
    return f"{run.record['held_out']} {task.format_summary(run.scores)}"


def run_inspect(data: Sequence[str] | None, json: bool, **settings: Any) -> None:
    from nin_keras.data.summary import format_summary

    summary = nin_keras.inspect(data, **settings)
    lines = map(escape_control_characters, format_summary(summary, max_class_count=None))
    print(json_module.dumps(summary, indent=2) if json else "\n".join(lines))


def run_evaluate(model: str, data: Sequence[str] | None, json: bool, **settings: Any) -> None:
    evaluation = nin_keras.evaluate(model, data, verbose=True, **settings)
    if json:
        print(json_module.dumps(evaluation, indent=2))
        return
    from nin_keras.inference.comparison import format_comparison
    from nin_keras.tasks import get_task

    task = get_task(evaluation["task"])
    summary = f"{task.format_summary(evaluation)}{HELD_OUT_NOTES[evaluation['held_out']]}"
    if "top_k_accuracy" in evaluation:
        summary += f" The top-{settings['top_k']} accuracy is {evaluation['top_k_accuracy']:.2%}."
    lines = task.format_evaluation(evaluation)
    if "comparison" in evaluation:
        lines = format_comparison(evaluation["comparison"], task.primary_metric, settings["compare_to"])
    print(summary, *lines, sep="\n")


def run_update(**options: Any) -> None:
    from nin_keras.inference.comparison import format_comparison
    from nin_keras.tasks import get_task

    import_keras_quietly()
    run: Any = nin_keras.update(**options)
    if comparison := run.record["updates"][-1]["comparison"]:
        print(*format_comparison(comparison, get_task(run.record["task"]).primary_metric, options["run"]), sep="\n")
    _print_run_result(run)


def run_predict(
    model: str,
    images: Sequence[str],
    json: bool,
    runtime: str | None,
    top_k: int | None,
    csv: Path | None,
    sort_into: Path | None,
) -> int:
    from nin_keras.inference.classifier import check_top_k
    from nin_keras.workflows.predict import check_csv_path, find_image_files, predict_files, write_predictions_csv
    from nin_keras.workflows.sorting import ImageSorter

    check_top_k(top_k)
    if csv:
        check_csv_path(csv)
    image_paths = find_image_files(images)
    classifier = _load_classifier(model, runtime)
    if reason := classifier.get_unavailable_reason("unfamiliarity"):
        log_message(f"Note: no image will be marked as unfamiliar. {reason}")
    # The iterators are lazy, so each prediction is printed, sorted and written as soon as it is computed.
    printer = PredictionPrinter(json)
    predictions = printer.print_results(predict_files(classifier, image_paths, top_k))
    with lock_directory(sort_into, wait=True) if sort_into else nullcontext():
        if sort_into:
            sorter = ImageSorter(sort_into, classifier.class_names)
            predictions = map(sorter.sort_image, predictions)
        if csv:
            write_predictions_csv(csv, predictions, classifier.class_names)
        return printer.finish_output(predictions)


def run_explain(
    model: str, images: Sequence[str], out: str, all_classes: bool, against: str | None, json: bool, runtime: str | None
) -> int:
    from nin_keras.workflows.explain import explain_files
    from nin_keras.workflows.predict import find_image_files

    image_paths = find_image_files(images)
    classifier = _load_classifier(model, runtime)
    results = explain_files(classifier, image_paths, Path(out), all_classes, against)
    printer = PredictionPrinter(json)
    return printer.finish_output(printer.print_results(results))


def _load_classifier(model: str, runtime: str | None) -> Any:
    classifier = nin_keras.load(model, runtime=runtime)
    if not classifier.named:
        log_message("Note: the model was built without `class_names`, so its labels are output indices.")
    return classifier


def run_export(format: list[str] | None, json: bool, **options: Any) -> None:
    from nin_keras.exporters.formats import EXPORT_FORMATS
    from nin_keras.tasks import get_task

    exported_files = nin_keras.export(formats=",".join(format or EXPORT_FORMATS), verbose=True, **options)
    if json:
        print(json_module.dumps(exported_files, indent=2))
        return
    rows = [{"file": name, **entry} for name, entry in exported_files.items()]
    first_entry = next(iter(exported_files.values()))
    metric = get_task(first_entry["task"]).primary_metric
    column_formats = {
        "file": "",
        "bytes": ",",
        "max_difference": ".1e",
        metric.name: metric.format_spec,
        "latency_ms": ".2f",
        "working_memory": ",",
        "note": "",
    }
    print(*format_table(rows, column_formats), sep="\n")


def run_tune(**options: Any) -> None:
    import_keras_quietly()
    run = nin_keras.tune(**options)
    if run is not None:
        print(f"The best trial has {_format_run_scores(run)} Saved in {escape_control_characters(run.path)}.")
        print(f"See trials.csv and trials.png in {escape_control_characters(run.path.parent)}.")


def run_compare(**options: Any) -> None:
    import_keras_quietly()
    rows = nin_keras.compare(**options)
    column_formats = {
        "variant": "",
        "accuracy": ".2%",
        "spread": ".2%",
        "parameters": ",",
        "seconds": ".1f",
        "paper_error": ".2f",
        "note": "",
    }
    print(*format_table(rows, column_formats), sep="\n")
