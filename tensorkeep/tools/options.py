"""The filters that `inspect` and `diff` both take."""

from enum import StrEnum
from typing import Annotated

import typer


class Role(StrEnum):
    weights = "weights"
    optimizer = "optimizer"
    averages = "averages"
    tied = "tied"
    other = "other"


Include = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Only this key, scope or name; * is any text. Repeatable."
    ),
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave this out. Repeatable.")
]
Roles = Annotated[
    list[Role] | None,
    typer.Option("--role", metavar="ROLE", help=f"Only these: {', '.join(Role)}. Repeatable."),
]
