"""Work out which tensor of a source fills which of a template. Pure and deterministic.

`weights.infer` is the way in, and `training` lets optimizer state follow its variables. The section
on the mapper in docs/architecture.md says what each module does.
"""

__all__: list[str] = []
