"""Our kernel declarations against the emulator's prototypes and the vendor's."""

import json
import re
from pathlib import Path

import pytest

from jax_aclnn._core.registry import all_operators
from jax_aclnn._kernels.catalogue import COMPILER_KERNELS, KERNELS as CATALOGUE
from jax_aclnn._kernels.kernel import KINDS
from jax_aclnn.testing import emulator

VENDOR_KERNELS = Path(__file__).parents[3] / "shared/cann/kernels.json"
needs_vendor = pytest.mark.skipif(not VENDOR_KERNELS.exists(), reason="needs the vendor's list")


KERNELS = [k for op in all_operators() for k in op.kernels]


def is_listed(kernel):
    """The vendor's list leaves out its ops-transformer repository."""
    return not re.search("Attention|Rotary|GroupedMatmul", kernel.name)


def kinds(parameters):
    return [KINDS[re.sub(r"\bconst\b|\s", "", c_type)] for c_type, _ in parameters]


def test_the_emulator_has_every_declared_kernel():
    prototypes, outputs = emulator.kernels(), emulator.kernel_outputs()
    for kernel in [*KERNELS, *CATALOGUE.values()]:
        real = prototypes[kernel.name]
        assert [p.kind for p in kernel.parameters] == kinds(real), kernel
        written = {
            name for p, (_, name) in zip(kernel.parameters, real, strict=True) if p.is_output
        }
        assert written <= set(outputs[kernel.name]), kernel


def test_the_catalogue_has_exactly_the_kernels_that_are_used():
    assert {kernel.name for kernel in (*KERNELS, *COMPILER_KERNELS)} == CATALOGUE.keys()


@needs_vendor
def test_the_compilers_kernels_are_listed_for_its_chips():
    vendor = json.loads(VENDOR_KERNELS.read_text())
    for kernel in filter(is_listed, COMPILER_KERNELS):
        assert {"910b", "A3"} <= set(vendor[kernel.name]["products"]), kernel


@needs_vendor
def test_signatures_and_chips_are_the_vendors():
    vendor = json.loads(VENDOR_KERNELS.read_text())
    for kernel in filter(is_listed, KERNELS):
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
