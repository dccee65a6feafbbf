"""The fitted model: its predictions, metrics, summary, file and ONNX graph."""
