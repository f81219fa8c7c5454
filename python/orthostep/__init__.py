"""A Muon optimizer that gives the same bits on Hopper, on a CPU and under every layout."""

from ._comparison import compare_orthogonalizer
from ._groups import get_default_muon_param_groups
from ._manifest import write_manifest
from ._muon import Muon
from ._native import VERSION as __version__
from ._orthogonalize import orthogonalize
from ._reduction import reduce_in_order
from ._sweep import check_layouts
from ._trainer import register_with_torch_load as _register_with_torch_load
from ._verdicts import Finding, LayoutReport

__all__ = [
    "Finding",
    "LayoutReport",
    "Muon",
    "__version__",
    "check_layouts",
    "compare_orthogonalizer",
    "get_default_muon_param_groups",
    "orthogonalize",
    "reduce_in_order",
    "write_manifest",
]

_register_with_torch_load()
