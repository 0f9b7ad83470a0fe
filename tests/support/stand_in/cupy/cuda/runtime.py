import os


class CUDARuntimeError(RuntimeError):
    pass


def getDeviceCount():
    if not (listed := os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")):
        raise CUDARuntimeError("cudaErrorNoDevice")
    return len(listed.split(","))


def driverGetVersion():
    return 12080


def getDeviceProperties(device):
    assert device < getDeviceCount()
    return {"name": b"Stand-in", "totalGlobalMem": 16_000_000_000}


def runtimeGetVersion():
    return 12080
