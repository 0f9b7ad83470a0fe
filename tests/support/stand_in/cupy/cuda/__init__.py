from cupy.cuda import device, memory, runtime, stream  # noqa: F401
from cupy.cuda.device import Device  # noqa: F401
from cupy.cuda.stream import Event, Stream  # noqa: F401

_null = Stream(null=True)


class MemoryPool:
    def free_all_blocks(self):
        pass


def get_current_stream():
    return _null
