"""What the formats that keep tensors in protobuf messages share: V1, GraphDef and ONNX."""

__all__: list[str] = []
