"""The log of a build's stages, which the command line shows as its progress."""

import logging

log = logging.getLogger("tensmith")
