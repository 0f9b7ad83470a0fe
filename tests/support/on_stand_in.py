"""Custom code for `--code`. Thinc's kernels need a real GPU, so its layers stay on the host."""

import thinc.api

thinc.api.require_gpu = lambda gpu_id: True
