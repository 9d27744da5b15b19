"""Verified SavedModel, TFLite and ONNX files."""
