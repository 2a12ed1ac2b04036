"""The table in which a kernel for many tensors looks each one up.

It is int64s in the GPU's memory: the number of records, and then the records. A record has the
number of its first piece, its tensors' size, the address of each, and room for temporaries.
"""

import enum
from typing import NamedTuple

PIECE = 8192  # elements: enough to hide the search of the table, and few enough to share out evenly
FIRST_PIECE, SIZE, ADDRESSES = range(3)  # places in a record


class BufferLocation(enum.Enum):
    """Where a kernel's buffer is."""

    LISTED = "at an address in the record"
    IN_RECORD = "in the record itself: a temporary of one element"
    SHARED = "at an address that is an argument, for all records alike"
    RESULT = "in an array that is an argument, with an element for each program"


class Home(NamedTuple):
    """Where a kernel for many tensors finds one of its buffers."""

    location: BufferLocation
    place: int  # in the record, or among the arguments that are addresses
