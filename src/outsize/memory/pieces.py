"""TRANSITION"""

from outsize.memory.swap_files import Storage as Home
from outsize.memory.written_file import WrittenFile, cannot_write

__all__ = ["Home", "WrittenFile", "cannot_write"]
