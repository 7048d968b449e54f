"""Bounds on input, far above real use. Past one, a file is refused before it can exhaust memory or time."""

MAX_ROW_CHARACTERS = 4 << 20
MAX_NESTING = 100  # of lists and objects, in a row or a YAML file
MAX_YAML_CHARACTERS = 1 << 20
MAX_YAML_VALUES = 100_000  # an alias counts as all that it stands for
MAX_CELLS = 200  # of a sweep
MAX_FRAME_PIXELS = 8192 * 8192
MAX_FRAMES_BYTES = 16 << 30  # of one clip's kept frames
MAX_SOUND_HOURS = 4
