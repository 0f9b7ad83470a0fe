"""Processes that tests start go without PyTorch, which takes seconds, unless a test asks for it."""

import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

if not os.environ.get("TEST_WITH_TORCH"):
    source = Path(__file__).parents[3] / "pipeline/oarlock/patches/imports.py"
    loader, module = SourceFileLoader("hiding", str(source)), ModuleType("hiding")
    loader.exec_module(module)
    module.hide_torch()
