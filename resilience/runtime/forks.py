"""A forked child inherits locks that may be held and none of the threads that would free them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from operator import methodcaller
from typing import Any
from weakref import WeakKeyDictionary

Renew = Callable[[Any], object]
_watched: WeakKeyDictionary[object, Renew] = WeakKeyDictionary()
_ITS_OWN_METHOD = methodcaller("after_fork")


def renew_after_fork(owner: object, renew: Renew = _ITS_OWN_METHOD) -> None:
    _watched[owner] = renew


def _renew_all() -> None:
    with ExitStack() as renewals:  # One that fails must not leave the rest sharing sockets.
        for owner, renew in list(_watched.items()):
            renewals.callback(renew, owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
