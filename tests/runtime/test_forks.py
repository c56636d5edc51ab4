"""What a forked child renews."""

import pytest

from resilience.runtime import forks


def test_one_renewal_that_fails_stops_no_other(monkeypatch):
    renewed = []

    class Failing:
        def after_fork(self):
            renewed.append(self)
            raise RuntimeError

    owners = [Failing(), Failing()]
    monkeypatch.setattr(forks, "_watched", {})
    for owner in owners:
        forks.renew_after_fork(owner)
    with pytest.raises(RuntimeError):
        forks._renew_all()
    assert set(renewed) == set(owners)
