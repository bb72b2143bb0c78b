"""The defaults that the library and the command line share. Importing them costs nothing."""

BACKBONE = "google/siglip-base-patch16-224"
SMALL_MODEL = "facebook/dinov2-small"
METHOD = "diki-plus"
TOP = 5
SUGGESTIONS = 20
NEIGHBOURS = 3
EVERY = 1.0  # seconds between the frames that are taken from a video
QUOTA_GB = 10.0
