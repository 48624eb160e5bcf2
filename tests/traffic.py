"""Counting what the relay in this process sends."""

import contextlib
from collections import Counter
from unittest import mock

from drmaapool.protocol.channel import Channel
from drmaapool.protocol.packing import size_of


@contextlib.contextmanager
def bytes_to_jobs():
    """The bytes of functions, values and items that each job's channel is given in the block."""
    sent, post = Counter(), Channel.post

    def counting_post(channel, message, frames=()):
        if frames:
            sent[channel] += size_of(frames)
        post(channel, message, frames)

    with mock.patch.object(Channel, "post", counting_post):
        yield sent
