import graphlib
import subprocess
import sys

import grimp

PACKAGES = ("agents", "harness", "policies", "reports", "scenes")


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("scenes.scene") < order.index("harness.closed_loop")


def test_package_import_loads_no_torch_numba_or_habitat():
    code = f"import sys, {', '.join(PACKAGES)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "scenes" in loaded and not {"torch", "numba", "habitat_sim"} & set(loaded)
