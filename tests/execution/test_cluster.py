import socket

from tests.support import make_tiny


def test_a_dead_address_is_refused_at_once(cli, monkeypatch):
    make_tiny()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{closed.getsockname()[1]}")
        refused = cli("sweep", "dwf", "--data", "tiny", "--preset", "demo", status=2)
    assert "No Ray cluster answers" in refused.err
