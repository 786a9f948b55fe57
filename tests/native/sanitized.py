"""Runs pytest on another build of the native code: sanitized.py LIBRARY [pytest's arguments]"""

import importlib.util
import sys

import pytest

import outsize

specification = importlib.util.spec_from_file_location("outsize._native", sys.argv[1])
assert specification.name not in sys.modules
outsize._native = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
specification.loader.exec_module(outsize._native)
sys.exit(pytest.main(sys.argv[2:]))
