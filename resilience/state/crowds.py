"""A head count of the processes whose calls queue for the same keys, so each can take its share.

Each process keeps a short claim in a row of the lease kind. A change to that kind of row does not
make other processes read the blocks again.
"""

from resilience.state import store as rows
from resilience.state.records import Claim, Scope, alive, cut_back
from resilience.state.store import Row, Store

_PRESENCE = 1.0  # a process stays counted for four polls
_RENEW_WITH = 0.6  # seconds left, which allows for one late poll
MOST_COUNTED = 32  # with more writers to one row, their conflicts could pass for an outage


def count_in(store: Store, queue: Scope, member: str) -> int:
    """Count `member` among the processes that share a queue, and return how many there are."""
    count = 1

    def sign(old: str | None, now: float) -> Row | None:
        nonlocal count
        line = cut_back(rows.read_line(old), beyond=now + _PRESENCE, to=now + _PRESENCE)
        roll = {claim.turn: claim for claim in alive(line, now)}
        own = roll.get(member)
        is_due = own is not None and own.expires - now < _RENEW_WITH
        if is_due or (own is None and len(roll) < MOST_COUNTED):
            roll[member] = Claim(member, now + _PRESENCE)
        count = len(roll)
        return rows.write_line(tuple(roll.values()))

    store.change(rows.LEASE, f"queue:{rows.name_of(queue)}", sign)
    return count
