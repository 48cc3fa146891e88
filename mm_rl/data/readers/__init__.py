"""Random access to the rows of data files, one reader per format."""

from mm_rl.data.readers.locate import open_rows

__all__ = ["open_rows"]
