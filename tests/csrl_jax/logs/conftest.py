import pytest

import csrl_jax as csrl


@pytest.fixture
def read_text(tmp_path):
    """Write some text or bytes to a file, and read that as a log."""

    def read(text, actions=None, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return csrl.read_log(tmp_path / name, actions, **options)

    return read
