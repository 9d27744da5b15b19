"""Running each exported file in its own runtime, and comparing it with the Keras model that it came from."""

import io
import math
import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from PIL import ExifTags, Image

from nin_keras.data.dataset import Dataset
from nin_keras.data.readers.file_sources import FileImageReader
from nin_keras.data.sources import get_recorded_source
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.errors import NINError
from nin_keras.exporters.exporting import ExportJob
from nin_keras.exporters.formats import ExportArtifact
from nin_keras.exporters.sanity_checks import check_predictions, check_training_pixel_scale
from nin_keras.images.decoding import convert_channels, generate_smooth_noise
from nin_keras.inference.class_order import align_labels
from nin_keras.inference.classifier import TENSORFLOW_BATCH_PIXELS, Classifier, Runner
from nin_keras.inference.evaluation import load_evaluation_data
from nin_keras.inference.loading import load
from nin_keras.inference.predictions import estimate_improvement
from nin_keras.models.graph import ModelGraph, clone_layer
from nin_keras.models.structure import get_output_layer
from nin_keras.runs.directory import is_bundled
from nin_keras.runs.migrations import matches_run_weights
from nin_keras.runs.records import ExportedFile, ModelMetadata
from nin_keras.tasks.base import Evaluator
from nin_keras.utils.arrays import count_images_within

OUTPUT_TOLERANCES = {"float32": 1e-4, "float16": 1e-2}
DECODING_TOLERANCE = 2e-2
SAVING_TOLERANCE = 0.1  # a model in memory may have run on a GPU, or in half precision
OOD_RELATIVE_TOLERANCE = 0.01
MAX_CHANGED_OOD_FRACTION = 0.03  # of images that int8 may move across an OOD score of 1
MAX_RECALL_LOSS = 0.02  # that int8 may cause in a class with a target recall
MAX_OOD_SAMPLES, MAX_SCORED_SAMPLES, MAX_CALIBRATION_IMAGES = 1000, 10_000, 500
MAX_IMAGE_BYTES, MAX_CALIBRATION_PIXELS = 2**28, 128 * 224**2


class Measurement(NamedTuple):
    """A file's entry in `export.json`, its main outputs, and the largest relative error of its OOD scores."""

    entry: ExportedFile
    outputs: np.ndarray
    ood_error: float


class Verifier:
    """Holds the images to verify on, and Keras's outputs for them.

    Args:
        network: The user's unchanged model.
        folded: Its inference form, which has the outputs that `network` lacks.
        job: Names the data.
        log: Shows a line of progress.
    """

    def __init__(self, network: keras.Model, folded: Classifier, job: ExportJob, log: Callable[[str], None]) -> None:
        metadata, (height, width, channel_count) = folded.facts, folded.input_shape
        self.reference = _create_reference(network, metadata)
        self.task = self.reference.task
        self.labels: np.ndarray | None = None
        self.is_held_out: bool | None = None
        self.image_paths = list(job.image_paths)
        if job.in_memory_outputs:
            images, outputs = job.in_memory_outputs
            difference = np.abs(
                self.reference.predict(images) - _get_missing_activation(network, metadata)(outputs)
            ).max()
            _check_tolerance(job.model_path, "once saved and loaded again, it differs by", difference, SAVING_TOLERANCE)
        is_from_run = job.run and matches_run_weights(
            job.run.record, job.run.path, metadata["weights"], is_run_model=True
        )
        self.run = job.run if is_from_run else None

        dataset = self._load_dataset(job)
        if dataset is None:
            if self.run is None:
                check_training_pixel_scale(network, folded.input_shape)
            log("There is no data, so files are verified on synthetic images, with no accuracy.")
            self.images = self.calibration_images = convert_channels(
                generate_smooth_noise(16, (height, width)), channel_count
            )
        else:
            self._select_images(dataset, "int8" in job.extra_precisions)
            summary = format_summary(summarize_manifest(dataset), max_class_count=0)
            for line in (*summary, *summarize_audit(dataset), f"Verifying on {len(self.images):,} images"):
                log(line)
        self.expected = self.reference.predict(self.images)
        if not np.isfinite(self.expected).all():
            raise NINError("The model gives NaN or infinite outputs, so it cannot be exported. Train it again.")
        if dataset is not None and self.labels is not None:
            check_predictions(
                network, self.reference, self.task, dataset, self.sample_indices, self.labels, self.expected
            )

        self.expected_ood_scores = None
        if not folded.get_unavailable_reason("unfamiliarity"):
            noise = np.random.default_rng(0).integers(0, 256, (1, *folded.input_shape), "uint8")
            smooth_noise = convert_channels(generate_smooth_noise(6, (height, width)), channel_count)
            self.synthetic_images = np.concatenate([np.zeros_like(noise), noise, smooth_noise])
            ood_images = np.concatenate([self.images[:MAX_OOD_SAMPLES], self.synthetic_images])
            self.expected_ood_scores = folded.unfamiliarity(ood_images)

    def _load_dataset(self, job: ExportJob) -> Dataset | None:
        if job.data is None:
            try:
                if self.run is None or is_bundled(self.run):
                    raise NINError("This model has no data of its own.")
                get_recorded_source(self.run.record)
            except NINError as error:
                if "int8" in job.extra_precisions:
                    raise NINError(f"int8 needs images to calibrate and score on: pass --data. {error}") from error
                return None
        dataset, self.is_held_out = load_evaluation_data(
            job.model_path, self.reference, self.run, job.data, job.label_options, verbose=False
        )
        return dataset

    def _select_images(self, dataset: Dataset, needs_calibration: bool) -> None:
        """Select training images of every class to calibrate on, and other images to score on."""
        splits, images = dataset.splits, dataset.images
        max_count = max(2, count_images_within(MAX_IMAGE_BYTES, images.shape))
        sufficient_count = min(MAX_CALIBRATION_IMAGES, count_images_within(MAX_CALIBRATION_PIXELS, images.size))
        calibration_count = min(max_count, max(sufficient_count, len(dataset.class_names)))
        scored_count = min(max_count, MAX_SCORED_SAMPLES)
        calibration_split = "train" if "train" in splits else next(iter(splits))
        # Verification chooses among int8 candidates, so it avoids the test split where it can.
        scored_split = "validation" if "validation" in splits else splits.held_out_name
        if scored_split is None or scored_split == calibration_split:
            indices = dataset.select_balanced_indices(calibration_split, calibration_count + scored_count)
            boundary = min(calibration_count, len(indices) // 2) if needs_calibration else 0
            calibration_indices, self.sample_indices = np.split(indices, [boundary])
        else:
            calibration_indices = dataset.select_balanced_indices(calibration_split, calibration_count)
            self.sample_indices = dataset.select_balanced_indices(scored_split, scored_count)
        if needs_calibration and not len(calibration_indices):
            raise NINError("int8 needs at least two images: some to calibrate on, and others to score on.")
        self.calibration_images, self.images = images.read(calibration_indices), images.read(self.sample_indices)
        self.task, self.labels = align_labels(self.reference, dataset, self.sample_indices)
        if isinstance(dataset.reader, FileImageReader):
            self.image_paths = [dataset.reader.paths[index] for index in self.sample_indices[:8]]

    def write_and_check(self, artifact: ExportArtifact, path: Path) -> ExportedFile:
        if candidates := artifact.write(path):
            return self.check_int8(path, candidates, artifact.is_optional) | artifact.get_requirements(path)
        return self.check_float(path, OUTPUT_TOLERANCES[artifact.precision])

    def check_float(self, path: Path, tolerance: float = OUTPUT_TOLERANCES["float32"]) -> ExportedFile:
        entry, _, ood_error = self._measure_file(path)
        _check_tolerance(
            path, "its unfamiliarity differs from Keras's by a fraction of", ood_error, OOD_RELATIVE_TOLERANCE
        )
        scaled_tolerance = tolerance * max(1.0, float(np.abs(self.expected).max()))  # outputs need not be probabilities
        _check_tolerance(
            path, f"its {self.task.output_name} differ from Keras's by", entry["max_difference"], scaled_tolerance
        )
        return entry

    def check_int8(self, path: Path, candidates: Iterator[str | None], is_optional: bool = False) -> ExportedFile:
        """Accept the first candidate that loses at most the metric's tolerance, beyond two standard errors."""
        metric, sample_count, baseline = self.task.primary_metric, len(self.images), self._evaluate(self.expected)
        for note in candidates:
            entry, outputs, _ = self._measure_file(path)
            improvement, standard_error = estimate_improvement(
                self.task, self._evaluate(outputs), baseline, sample_count
            )
            allowed_loss = metric.quantization_tolerance + 2 * standard_error
            changed_fraction = entry.get("verdicts_changed", 0)
            changed_error = math.sqrt(changed_fraction / min(sample_count, MAX_OOD_SAMPLES))
            keeps_ood_flags = changed_fraction <= MAX_CHANGED_OOD_FRACTION + 2 * changed_error
            weakened_class = self._find_weakened_class(outputs)
            if -improvement <= allowed_loss and np.isfinite(outputs).all() and keeps_ood_flags and not weakened_class:
                notes = [note] if note else []
                if allowed_loss > 6 * metric.quantization_tolerance:
                    notes.append(f"too few images to rule out a loss of {metric.format_value(allowed_loss)}")
                return {**entry, "note": "; ".join(notes) or None}
        problem = (
            f"loses {metric.format_value(-improvement)} of {metric.name}, "
            f"where {metric.format_value(allowed_loss)} is allowed"
        )
        if not keeps_ood_flags:
            problem = f"changes whether {changed_fraction:.0%} of images are unfamiliar"
        if weakened_class:
            problem = f"misses more images of {weakened_class!r} than its target recall allows"
        remedy = ", even with layers kept in float. Nothing was written. Export without --int8, or with --float16."
        raise NINError(f"{path.name} {problem}{'.' if is_optional else remedy}")

    def _find_weakened_class(self, outputs: np.ndarray) -> str | None:
        """Return a class with a target recall, if `outputs` lose more of it than one image and `MAX_RECALL_LOSS`."""
        if not (operating_point := self.reference.facts["operating_point"]):
            return None
        actual, expected = (self._evaluate(values).compute_scores()["per_class"] for values in (outputs, self.expected))
        for name in operating_point["target_recall"]:
            key = str(self.reference.class_names.index(name))
            loss = (expected[key]["recall"] or 0) - (actual[key]["recall"] or 0)
            if loss > MAX_RECALL_LOSS + 1 / max(1, expected[key]["count"]):
                return name
        return None

    def _evaluate(self, outputs: np.ndarray) -> Evaluator:
        assert self.labels is not None
        return self.task.evaluate_outputs(self.labels, outputs)

    def _measure_file(self, path: Path) -> Measurement:
        classifier, single_threaded = load(path), load(path, threads=1)
        if classifier.class_names != self.reference.class_names:
            raise NINError(f"{path.name} failed verification: its class names differ. Nothing was written.")
        outputs, ood_scores = classifier.predict_with_unfamiliarity(self.images)
        output_name = self.task.output_name
        if classifier.has_class_maps:
            logits = classifier.class_maps(self.images[:8]).mean(axis=(1, 2))
            difference = np.abs(keras.activations.get(classifier.facts["activation"])(logits) - outputs[:8]).max()
            _check_tolerance(path, f"its class maps differ from its {output_name} by", difference, DECODING_TOLERANCE)
        if classifier.run_encoded:
            self._check_decoding(path, classifier.run_encoded)
        durations = timeit.repeat(lambda: single_threaded.run(self.images[:1], [output_name]), number=1, repeat=21)
        metric_name, has_labels = self.task.primary_metric.name, self.labels is not None
        entry: Any = {
            "task": self.task.name,
            "bytes": sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()),
            "max_difference": float(np.abs(outputs - self.expected).max()),
            metric_name: self._evaluate(outputs).compute_primary_metric() if has_labels else None,
            f"keras_{metric_name}": self._evaluate(self.expected).compute_primary_metric() if has_labels else None,
            "images": len(self.images),
            "latency_ms": round(1000 * statistics.median(durations), 3),
            "held_out": self.is_held_out,
            "weights": self.reference.facts["weights"],
            "thresholds": self.reference.facts["thresholds"],
        }
        if self.expected_ood_scores is None or ood_scores is None:
            return Measurement(entry, outputs, 0.0)
        ood_scores = np.concatenate([ood_scores[:MAX_OOD_SAMPLES], classifier.unfamiliarity(self.synthetic_images)])
        entry["verdicts_changed"] = float(np.mean((ood_scores > 1) != (self.expected_ood_scores > 1)))
        return Measurement(entry, outputs, float(np.abs(ood_scores / self.expected_ood_scores - 1).max()))

    def _check_decoding(self, path: Path, run_encoded: Runner) -> None:
        """Send the `encoded` signature a rotated, non-square image and some of the data's files."""
        exif, buffer = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation] = 6
        Image.fromarray(generate_smooth_noise(1, (300, 500))[0]).save(buffer, "PNG", exif=exif)
        contents = (Path(image_path).read_bytes() for image_path in self.image_paths)
        files = [buffer.getvalue(), *(content for content in contents if content.startswith((b"\xff\xd8", b"\x89PNG")))]
        outputs, labels = run_encoded(files, [self.task.output_name, "label"])
        # The median, since one gray level can change the outputs for an image near a decision boundary.
        difference = float(np.median(np.abs(outputs - self.reference.predict(files)).max(axis=1)))
        _check_tolerance(path, "its `encoded` signature differs by", difference, DECODING_TOLERANCE)
        expected_label = self.reference.task.decode_prediction(outputs[0], self.reference.class_names)["label"]
        if labels[0] != expected_label.encode(errors="replace"):
            raise NINError(f"{path.name} failed verification: its label is not its top class. Nothing was written.")


def _create_reference(network: keras.Model, metadata: ModelMetadata) -> Classifier:
    """Return `network` as a classifier, with an activation added if it returns logits.

    A mixed-precision model has larger rounding errors than an export may, so a float32 copy is used instead.
    """
    graph = ModelGraph(network)
    is_mixed_precision = any(layer.compute_dtype != "float32" for layer in graph.layers)
    model = (
        graph.build_model(lambda operation: clone_layer(operation, dtype="float32")) if is_mixed_precision else network
    )
    activation = _get_missing_activation(network, metadata)

    def run_batch(batch: np.ndarray, _: Sequence[str]) -> list[np.ndarray]:
        return [np.asarray(activation(model.predict_on_batch(batch)))]

    return Classifier(metadata, run_batch, batch_pixels=TENSORFLOW_BATCH_PIXELS)


def _get_missing_activation(network: keras.Model, metadata: ModelMetadata) -> Callable[[Any], Any]:
    """Return the function from the outputs of `network` to those of its exports."""
    returns_logits = get_output_layer(network).spec.activation in (None, "linear")
    if network.output_shape[-1] < len(metadata["class_names"]):  # one output for two classes
        activation = keras.activations.get("sigmoid" if returns_logits else None)
        return lambda outputs: np.hstack([1 - activation(outputs), activation(outputs)])
    return keras.activations.get(metadata["activation"] if returns_logits else None)


def _check_tolerance(path: Path, problem: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:  # also true for NaN
        raise NINError(
            f"{path.name} failed verification: {problem} {difference:.2g}, and {tolerance:g} is allowed. "
            "Nothing was written. Omit this file's format or precision to get the others."
        )
