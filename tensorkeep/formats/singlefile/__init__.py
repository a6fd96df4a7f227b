"""What the formats that are one file share: byte sources, zips, the seal and shards."""

__all__: list[str] = []
