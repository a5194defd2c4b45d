import pytest

from medpriv.privacy.secure_sum import Share


@pytest.fixture
def streams(monkeypatch):
    """Fail if a site masks twice under one label."""
    seen, masked = [], Share.masked

    def record(self, steps):
        seen.append((self.site, self.label))
        return masked(self, steps)

    monkeypatch.setattr(Share, "masked", record)
    yield seen
    assert len(set(seen)) == len(seen) > 0
