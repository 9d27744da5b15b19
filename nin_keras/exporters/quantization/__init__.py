"""Preparing a float model for int8 conversion. Both steps are shared by TFLite and ONNX."""
