"""The child process of `export`. It writes its progress to standard output, and converter logs to standard error."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from nin_keras.errors import NINError
from nin_keras.exporters.exporting import ConversionResult, ExportJob
from nin_keras.exporters.formats import EXPORT_FORMATS, ExportSource
from nin_keras.exporters.publishing import check_overwrites
from nin_keras.utils.console import escape_control_characters
from nin_keras.utils.files import write_json
from nin_keras.utils.memory import configure_memory_management


def convert_and_verify(job: ExportJob, log: Callable[[str], None]) -> ConversionResult:
    """Write and verify the files of `job` in its staging directory. `log` receives each line of progress."""
    try:
        import tensorflow  # noqa: F401
    except ImportError as error:
        raise NINError(
            "Exporting needs TensorFlow. Install nin_keras with its dependencies, and export there."
        ) from error
    from nin_keras.exporters.quantization.equalization import equalize_channel_ranges
    from nin_keras.exporters.thresholds import fit_export_thresholds
    from nin_keras.exporters.verification import Verifier
    from nin_keras.inference.runtimes.keras import create_keras_classifier
    from nin_keras.models.folding import build_inference_model
    from nin_keras.models.structure import get_output_layer
    from nin_keras.models.transfer import load_network

    network = load_network(job.model_path)
    reference_network = load_network(job.model_path)  # stays unmodified, for verification
    output_layer = get_output_layer(network)
    spec = job.spec or output_layer.spec
    output_layer.spec = spec
    inference_model, metadata = build_inference_model(network)
    is_fitted_to_data = False
    if job.target_recall:
        spec, is_fitted_to_data = fit_export_thresholds(spec, create_keras_classifier(inference_model, metadata), job)
        if job.data is not None and not is_fitted_to_data:
            log("Note: the data has no new image, so the threshold is fitted to the run's calibration images.")
        metadata |= {"thresholds": list(spec.thresholds or ()), "operating_point": spec.operating_point}
    if spec.image_rule is None:
        log(
            "Note: the model does not record how its training images were read, so the export assumes pixels in 0-255 "
            "and an antialiased resize. Keras's directory loader resizes differently: pass its dataset as `data`."
        )
    if not spec.has_class_names:
        log("Note: the model was built without class_names, so its labels are only the indices of its outputs.")

    verifier = Verifier(reference_network, create_keras_classifier(inference_model, metadata), job, log)
    if is_fitted_to_data:
        verifier.is_held_out = False
    if "int8" in job.extra_precisions:
        equalize_channel_ranges(inference_model, verifier.calibration_images)
    source = ExportSource(inference_model, metadata, verifier.calibration_images, job.staging_directory, job.model_path)
    export_formats = [export_format for name, export_format in EXPORT_FORMATS.items() if name in job.formats]
    artifacts = [
        artifact
        for export_format in export_formats
        for artifact in export_format.list_artifacts(source)
        if artifact.precision in ("float32", *job.extra_precisions)
    ]
    check_overwrites(job.output_directory, (artifact.name for artifact in artifacts))

    entries = {}
    for artifact in artifacts:
        log(f"Writing and verifying {artifact.name}")
        try:
            entries[artifact.name] = verifier.write_and_check(artifact, job.staging_directory / artifact.name)
        except NINError as error:
            if not artifact.is_optional:
                raise
            log(f"Note: skipped {artifact.name}. {error}")
    return ConversionResult(files=entries, metadata=metadata, is_from_run=verifier.run is not None)


def main() -> None:
    configure_memory_management()
    # Keep the original standard output for progress, and redirect what libraries print to standard error.
    progress_stream = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)

    def log_progress(line: str) -> None:
        print(escape_control_characters(line), file=progress_stream, flush=True)

    job = pickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        result: object = convert_and_verify(job, log_progress)
    except (NINError, OSError) as error:
        result = {"error": str(error)}
    write_json(job.staging_directory / "result.json", result)
    os._exit(0)  # skips TensorFlow's shutdown, which takes a second


if __name__ == "__main__":
    main()
