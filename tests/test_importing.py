import gc
import sys

import pytest

from ailia_py.importing import importing_torch


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was_found(collecting, monkeypatch, request):
    request.addfinalizer(gc.enable)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    (gc.enable if collecting else gc.disable)()
    with pytest.raises(ImportError), importing_torch():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() == collecting
