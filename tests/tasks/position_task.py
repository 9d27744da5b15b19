"""A task from outside the package: regression of a horizontal position, as a fraction of the width."""

from pathlib import Path

import numpy as np

from nin_keras.tasks import ALL_SAMPLES, Evaluator, MetricSpec, ReportSection, Task


class AbsoluteErrorEvaluator(Evaluator):
    def __init__(self):
        self.errors = np.zeros(0)

    def update(self, labels, outputs):
        self.errors = np.concatenate([self.errors, np.abs(labels - outputs)[:, 0]])

    def compute_primary_metric(self, positions=ALL_SAMPLES):
        return float(self.errors[positions].mean())

    def compute_scores(self, group_ids=None):
        return {"count": len(self.errors), "mean_absolute_error": self.compute_primary_metric()}


class PositionTask(Task):
    name = "position"
    description = "one number per image"
    primary_metric = MetricSpec("mean_absolute_error", higher_is_better=False, quantization_tolerance=0.02)
    output_name = "position"
    has_spatial_annotations = True

    def transform_annotations(self, labels, affine):
        return affine[:, 0, :1] * labels + affine[:, 0, 2:]

    def compute_loss(self, labels, logits, label_smoothing=0.0):
        return self.compute_sample_metric(labels, logits)

    def compute_sample_metric(self, labels, logits):
        from keras import ops

        return ops.abs(labels - ops.cast(logits, "float32"))[:, 0]

    def create_evaluator(self, class_names):
        return AbsoluteErrorEvaluator()

    def build_report_sections(self, evaluator):
        return [ReportSection("Errors", Path(__file__).with_suffix(".html"), {"largest": evaluator.errors.max()})]
