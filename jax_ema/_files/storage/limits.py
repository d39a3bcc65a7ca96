"""Bounds on what a file may declare. Each is far above any real checkpoint."""

NESTING = 200
PICKLE_OPCODES = 30_000_000
PICKLE_STACK = 1_000_000
OBJECTS = 5_000_000
NAME_BYTES = 2**30
JSON_BYTES = 2**28
# A tensor may be larger than its storage, since `expand` repeats elements, but not beyond this.
EXPANDED_BYTES = 2**32
CHUNKS = 2**20  # Of one Zarr array. TensorStore plans the read of every one before it begins.
FOLDERS = 200_000  # Of one tree of Zarr arrays.


class Malformed(Exception):
    """The bytes are not a readable checkpoint. Whoever knows the file's name reports it."""


class Unsupported(Malformed):
    """The same, for a file that may well be whole. To fetch it again would not help."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Malformed(cause)


def within(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise Unsupported(f"it passes the limit of {limit:,} {what}")
