"""The standard metadata that MediaPipe's and Android's image classifiers read.

Its schema is `metadata_schema.fbs` in tensorflow/tflite-support, whose writer cannot be installed with TensorFlow.
A flatbuffer identifies a field only by its slot index in its table, so each dict below is keyed by slot index.
"""

from typing import Any

import flatbuffers
import numpy as np

from nin_keras.runs.records import ModelMetadata

METADATA_ENTRY_NAME = "TFLITE_METADATA"
LABELS_FILE = "labels.txt"

# Values of the schema's unions and enumerations.
FEATURE_PROPERTIES = 1
IMAGE_PROPERTIES = 2
NORMALIZATION_OPTIONS = 1
TENSOR_AXIS_LABELS = 2
COLOR_SPACE_BY_CHANNEL_COUNT = {3: 1, 1: 2}


def build_standard_metadata(model_name: str, metadata: ModelMetadata) -> bytes:
    """Return the metadata flatbuffer of a file with one input, of pixels in 0-255, and one output tensor."""
    color_space = COLOR_SPACE_BY_CHANNEL_COUNT[metadata["input_shape"][2]]
    input_table = {
        0: "images",  # name
        1: metadata["image_rule"],  # description
        3: {0: IMAGE_PROPERTIES, 1: {0: color_space}},  # content
        # process_units: a mean of 0 and a standard deviation of 1, because the model scales its own input.
        4: [{0: NORMALIZATION_OPTIONS, 1: {0: (0.0,), 1: (1.0,)}}],
        5: _build_stats_table(0, 255),
    }
    output_table = {
        0: metadata["outputs"][0],  # name
        1: "A value for each class.",  # description
        3: {0: FEATURE_PROPERTIES, 1: {}},  # content
        **({5: _build_stats_table(0, 1)} if metadata["activation"] else {}),
        6: [{0: LABELS_FILE, 1: "The name of each class.", 2: TENSOR_AXIS_LABELS}],  # associated_files
    }
    model_table = {
        0: model_name,
        1: f"An image classifier of {len(metadata['class_names'])} classes, from nin_keras.",  # description
        2: metadata["weights"] or "",  # version
        3: [{2: [input_table], 3: [output_table]}],  # subgraph_metadata
        7: "1.0.0",  # min_parser_version: the oldest that supports all these fields
    }
    builder = flatbuffers.Builder()
    builder.Finish(_serialize_value(builder, model_table), file_identifier=b"M001")
    return bytes(builder.Output())


def _build_stats_table(min_value: float, max_value: float) -> dict[int, tuple[float]]:
    return {0: (max_value,), 1: (min_value,)}


def _serialize_value(builder: flatbuffers.Builder, value: Any) -> int:
    """Write `value` to `builder`, and return its offset.

    `value` is a string, a tuple of floats, a list, or a table as a dict. An integer field of a table takes one byte.
    """
    if isinstance(value, str):
        return builder.CreateString(value, errors="replace")
    if isinstance(value, tuple):
        return builder.CreateNumpyVector(np.array(value, "float32"))
    if isinstance(value, list):
        item_offsets = [_serialize_value(builder, item) for item in value]
        builder.StartVector(4, len(item_offsets), 4)
        for offset in reversed(item_offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    field_offsets = {
        slot: _serialize_value(builder, field) for slot, field in value.items() if not isinstance(field, int)
    }
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in field_offsets:
            builder.PrependUOffsetTRelativeSlot(slot, field_offsets[slot], 0)
        else:
            builder.PrependUint8Slot(slot, field, 0)
    return builder.EndObject()
