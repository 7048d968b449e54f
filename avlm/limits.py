"""Bounds on input, far above real use. Past one, a file is refused before it can exhaust memory or time."""

MAX_ROW_CHARACTERS = 4 << 20
MAX_NESTING = 100  # of lists and objects, in a row or a YAML file
MAX_COLUMNS = 16_384  # these two are Excel's own
MAX_SHEET_ROWS = 1 << 20
MAX_WORKBOOK_BYTES = 1 << 30  # unzipped
MAX_PARQUET_MEMORY = 2 << 30  # while it is read
MAX_ZIP_RATIO = 200  # of a workbook's XML to its file, past SMALL_BYTES
MAX_ROWS_RATIO = 2000  # of the rows as JSON to their workbook or parquet file, past SMALL_BYTES
SMALL_BYTES = 64 << 20
MAX_QUESTIONS = 1000  # that are asked of each clip of a folder
MAX_YAML_CHARACTERS = 1 << 20
MAX_YAML_VALUES = 100_000  # an alias counts as all that it stands for
MAX_CELLS = 200  # of a sweep
MAX_FRAME_PIXELS = 8192 * 8192
MAX_FRAMES_BYTES = 16 << 30  # of one clip's kept frames
MAX_SOUND_HOURS = 4
