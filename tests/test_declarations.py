"""Our kernel declarations against the emulator's prototypes and the vendor's."""

import json
import re
from pathlib import Path

import pytest

from jax_aclnn import primitives
from jax_aclnn._lowering.kernel import KINDS
from jax_aclnn.testing import emulator

VENDOR_KERNELS = Path(__file__).parents[2] / "shared/cann/kernels.json"
needs_vendor = pytest.mark.skipif(not VENDOR_KERNELS.exists(), reason="needs the vendor's list")

OPERATORS = [p.operator for name, p in vars(primitives).items() if name.endswith("_p")]
KERNELS = [k for op in OPERATORS for k in op.forward_kernels + op.backward_kernels]


def kinds(parameters):
    return [KINDS[re.sub(r"\bconst\b|\s", "", c_type)] for c_type, _ in parameters]


def test_the_emulator_has_every_declared_kernel():
    prototypes = emulator.kernels()
    for kernel in KERNELS:
        assert [p.kind for p in kernel.parameters] == kinds(prototypes[kernel.name]), kernel


@needs_vendor
def test_signatures_and_chips_are_the_vendors():
    vendor = json.loads(VENDOR_KERNELS.read_text())
    for kernel in KERNELS:
        entry = vendor[kernel.name]
        assert [p.kind for p in kernel.parameters] == kinds(entry["parameters"]), kernel
        chips = {"A2" if product == "910b" else product.upper() for product in entry["products"]}
        assert set(kernel.chips) == chips, kernel


@needs_vendor
def test_every_parameter_type_of_the_vendors_can_be_declared():
    vendor = json.loads(VENDOR_KERNELS.read_text())
    assert {kind for entry in vendor.values() for kind in kinds(entry["parameters"])} == set(
        KINDS.values()
    )
