"""The library's one logger. No record holds conversation text or a key."""

import logging

log = logging.getLogger("routefit")
