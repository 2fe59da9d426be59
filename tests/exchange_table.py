"""DLPack's table of C functions, for the stand-in for torch."""

import ctypes

import numpy as np

from akg_compare.interop import dlpack

Pointer, Tensor = ctypes.c_void_p, ctypes.POINTER(dlpack._Tensor)
_NAME = b"dlpack_exchange_api"
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, Pointer, ctypes.c_char_p, Pointer)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Table:
    def __init__(self, library):
        self._library, self._lent, self._callbacks = library, {}, []
        self._deleter = self._in_c(self._delete, Pointer)
        self._words = (Pointer * 7)(
            1,
            None,
            self._in_c(self._allocate, Tensor, ctypes.POINTER(Pointer), Pointer, Pointer),
            None,
            None,
            self._in_c(self._describe, ctypes.py_object, Tensor),
            self._in_c(self._stream, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(Pointer)),
        )
        self.capsule = _new_capsule(self._words, _NAME, None)

    def _in_c(self, function, *parameters):
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function))
        return ctypes.cast(self._callbacks[-1], Pointer).value

    def _describe(self, tensor, found):
        axes, dtype = ctypes.c_int64 * len(tensor.shape), np.dtype(tensor.dtype)
        tensor.axes = axes(*tensor.shape), axes(*tensor.stride())
        kind = _CODES[dtype.kind], 8 * dtype.itemsize, 1
        found[0] = dlpack._Tensor(tensor.data_ptr(), 2, 0, len(tensor.shape), *kind, *tensor.axes)
        return 0

    def _allocate(self, like, made, *_):
        memory, managed = self._library._allocate(like[0].shape[0]), dlpack._Versioned()
        managed.manager[1], managed.tensor.data = self._deleter, memory.address
        made[0] = ctypes.addressof(managed)
        self._lent[made[0]] = managed, memory
        return 0

    def _delete(self, managed):
        del self._lent[managed]
        return 0

    def _stream(self, _kind, _device, found):
        found[0] = self._library.stream
        return 0
