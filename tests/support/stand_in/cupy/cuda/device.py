import os
import sys
import threading


class Device:
    def __init__(self, device=None):
        pass

    @property
    def pci_bus_id(self):
        """Ranks that are threads of one process count as having a device each."""
        return os.environ.get("CUDA_VISIBLE_DEVICES", str(threading.get_ident()))

    @property
    def mem_info(self):
        return 16_000_000_000, 16_000_000_000

    def use(self):
        thinc = sys.modules.get("thinc.compat")
        if thinc and thinc.has_cupy and thinc.has_torch:
            from cupy import _torch

            _torch.on_device()
