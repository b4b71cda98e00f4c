import re
import sys

import pytest

from benchmarks import ros_node
from tests.support.ros import require_ros


@pytest.mark.exhaustive
def test_it_reports_what_the_node_adds(bundle, monkeypatch, capsys):
    require_ros()
    monkeypatch.setattr(sys, "argv", ["benchmark", str(bundle), "--pairs=2"])
    ros_node.main()
    assert re.search(r"adds: median -?[\d.]+ ms, .* of 2 pairs", capsys.readouterr().out)
