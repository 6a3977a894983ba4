"""Read the two protocol buffers of XLA's that jaxlib cannot take apart for us."""

from collections.abc import Iterator

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def fields(message: bytes, number: int) -> Iterator[bytes]:
    """The contents of each message, string or packed list that has this field number."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        kind = key & 7
        if kind == _VARINT:
            _, position = _varint(message, position)
        elif kind in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[kind]
        elif kind == _LENGTH_DELIMITED:
            length, start = _varint(message, position)
            position = start + length
            if key >> 3 == number and position <= len(message):
                yield message[start:position]
        else:
            raise ValueError("this is not a protocol buffer")
    if position > len(message):
        raise ValueError("the protocol buffer is cut short")


def integers(packed: bytes) -> Iterator[int]:
    position = 0
    while position < len(packed):
        value, position = _varint(packed, position)
        yield value


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for position in range(start, len(data)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise ValueError("the protocol buffer is cut short")
