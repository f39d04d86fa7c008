"""Size limits above which an input is rejected before it is read."""

MAX_PIXELS = 256_000_000
MAX_IMAGE_BYTES = 2**30
MAX_LABEL_BYTES = 2**31
MAX_YAML_BYTES = 2**20
MAX_DIRECTORY_DEPTH = 64
MAX_XML_DEPTH = 64
MAX_FILES = 5_000_000
MAX_CACHE_BYTES = 2**32  # a larger fingerprint cache is cleared
