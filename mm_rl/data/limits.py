"""The bounds on what a data file may hold, so that a stray file is refused before it exhausts a worker."""

MAX_ROW_BYTES = 64 * 2**20
"""One row with its embedded images, and also one image file."""
MAX_NESTING = 32
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_TEMPLATE_CHARACTERS = 2**22
"""A template file, and the text that a Jinja template makes of one row."""
MAX_TEMPLATE_LOOPS = 100_000

ROW_TOO_LARGE = (
    f"the row is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Shrink its images, or store them as files beside it."
)
ROW_TOO_DEEP = f"lists and objects nest deeper than the limit of {MAX_NESTING} levels. Flatten the row."
