import pytest

from steadyjax import _stop
from steadyjax._stop.replay import replayed


@pytest.fixture
def replays(monkeypatch):
    """A list that grows each time that `stop_on_nan` replays a call."""
    seen = []
    for module in _stop, _stop.objections:
        monkeypatch.setattr(
            module, "replayed", lambda *a, **k: seen.append(1) or replayed(*a, **k)
        )
    return seen
