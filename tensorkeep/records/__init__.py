"""Take apart the objects of a training job that are not plain containers, and make them again.

A *record* is such an object as named children, with a header that says what it was. Making one
again imports nothing that the header names, and calls no constructor of the user's.
"""

__all__: list[str] = []
