import pytest

from support.node import Node


@pytest.fixture(autouse=True)
def warm_nodes(request, monkeypatch):
    monkeypatch.setattr(Node, "is_warm", not request.node.get_closest_marker("cold"))
