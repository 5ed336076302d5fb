"""The release's number. It is not read from the package's metadata, which a bare source tree lacks."""

VERSION = "0.1.0"
