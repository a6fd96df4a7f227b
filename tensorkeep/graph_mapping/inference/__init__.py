"""Work out which tensor of a source fills which of a template. Pure and deterministic.

`layers` groups each side's tensors, `conventions` reads each layer as neutral `parts`, `matching`
pairs the two sides, `spatial` withdraws what a flattening puts in doubt, and `training` lets
optimizer state follow its variables.
"""

__all__: list[str] = []
