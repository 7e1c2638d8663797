import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes, or a list of rows as JSON Lines, and gives the path."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save
