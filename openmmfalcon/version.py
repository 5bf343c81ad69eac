"""The release, which ensemble files record. A checkout that was never installed has no package metadata to ask."""

__version__ = "0.1.0"
