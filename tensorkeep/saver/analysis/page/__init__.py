"""The pages of `--html`: one for `inspect`, and one that `map` and `diff` share."""

__all__: list[str] = []
