"""Rewards under which a random model has groups to keep and groups to drop."""

import random
import time
import zlib


def coin(response, answer):
    """Right one time in four, by the text alone."""
    return 1.0 if zlib.crc32(response.encode()) % 4 == 0 else 0.0


def slow_coin(response, answer):
    time.sleep(random.random() ** 4 * 0.05)
    return coin(response, answer)


def spread(response, answer):
    """Different responses all but never tie."""
    return zlib.crc32(response.encode()) / 2**32


def never(response, answer):
    return 0.0


def broken(response, answer):
    raise ValueError("no such column")
