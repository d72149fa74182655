"""Networks: one graph form, its operators, and the two ways into it (JSON layers and ONNX)."""
