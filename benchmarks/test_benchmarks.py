import importlib
import inspect
import pkgutil
import re

import pytest

import benchmarks
import hilbert_head as hh
import studies
from benchmarks import roofline

NAMES = [
    module.name
    for package in (benchmarks, studies)
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    if ".test_" not in module.name
]


@pytest.mark.parametrize("name", NAMES)
def test_a_script_imports_and_uses_only_public_names(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name.startswith(("benchmarks", "studies", "tests", "hilbert_head")):
            raise
        pytest.skip(f"It needs {error.name}.")
    # Most scripts are run by hand, so a name that the library has dropped would go unseen.
    used = set(re.findall(r"\bhh\.(\w+)", inspect.getsource(module)))
    assert used <= {*hh.__all__, "keras", "__version__", "__file__"}


_HLO = """
%sliced (p: f32[1000,100]) -> f16[10,100] {
  %p = f32[1000,100]{1,0} parameter(0)
  %square = f32[1000,100]{1,0} multiply(%p, %p)
  %part = f32[10,100]{1,0} slice(%square), slice={[0:10], [0:100]}
  ROOT %half = f16[10,100]{1,0} convert(%part)
}

%usually (a: f32[1000,100]) -> f32[1000,100] {
  ROOT %a = f32[1000,100]{1,0} parameter(0)
}

%rarely (b: f32[1000,100]) -> f32[1000,100] {
  %b = f32[1000,100]{1,0} parameter(0)
  ROOT %sum = f32[1000,100]{1,0} all-reduce(%b), replica_groups={{0,1}}, to_apply=%add
}

ENTRY %main (x: f32[1000,100]) -> f32[1000,100] {
  %x = f32[1000,100]{1,0} parameter(0)
  %due = s32[] constant(0)
  %y = f16[10,100]{1,0} fusion(%x), kind=kLoop, calls=%sliced
  %gram = f32[100,100]{1,0} dot(%y, %y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  ROOT %z = f32[1000,100]{1,0} conditional(%due, %x, %x), branch_computations={%usually, %rarely}
}
"""


def test_the_roofline_of_a_program_worked_out_by_hand():
    gpu = roofline.Gpu(bandwidth=1000, f32=1, tf32=1, bf16=1, f16=100)
    cost = roofline.cost(_HLO, gpu, devices=2, period=8)
    assert cost["bytes"] == (4000 + 2000) + (2 * 2000 + 40_000)
    assert cost["seconds"] == 6000 / 1000 + 2 * 100 * 100 * 10 / 100
    assert (cost["received"], cost["waits"], cost["depth"]) == (400_000 / 8, 1, 10)
