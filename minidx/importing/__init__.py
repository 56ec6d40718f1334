"""Reading ONNX models: a graph as data, and the table from its operators to ops."""
