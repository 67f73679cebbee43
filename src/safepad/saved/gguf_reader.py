"""The gguf package's reader, made to refuse a truncated file and to read a vocabulary quickly."""

import struct
from typing import Any

import gguf
import numpy as np


def metadata_of(path: str) -> dict[str, Any]:
    """Every key and its value. The tensors are mapped, to see that they are all there."""
    return {key: field.contents() for key, field in _Reader(path).fields.items()}


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package's own method reads past the end of a file in silence."""
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        self._require(offset + int(count) * ordered.itemsize)
        return np.frombuffer(self.data, ordered, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """The package makes two NumPy arrays of each token. This gives a list as one value."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            values, end = self._strings(start, count)
        elif kind in self.gguf_scalar_to_np:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), start + numbers.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        holder = np.empty(1, object)
        holder[0] = values
        return end - orig_offs, [holder], [0], [gguf.GGUFValueType.UINT8]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        length = struct.Struct("<Q" if self.endianess == gguf.GGUFEndian.LITTLE else ">Q")
        data, strings = self.data.data, []
        self._require(offset + count * length.size)
        for _ in range(count):
            start = self._require(offset + length.size)
            offset = self._require(start + length.unpack_from(data, offset)[0])
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _require(self, end: int) -> int:
        if end > self.data.size:
            raise EOFError("it is truncated")
        return end
