"""Infer which tensor of a source fills which of a template. Pure and deterministic.

`weights.infer` is the entry point, and `training` maps optimizer state after its variables. The
section on the mapper in docs/architecture.md says what each module does.
"""

__all__: list[str] = []
