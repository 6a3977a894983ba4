"""Which libraries the handler opens, on imitation CANN installations.

A process loads CANN once, so each case asks `jax_aclnn_describe` in a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax_aclnn._native import library

ASK = """
import ctypes, json, os, sys
handler, name, kernels, environments = sys.argv[1:]
describe = ctypes.CDLL(handler).jax_aclnn_describe
describe.restype = ctypes.c_char_p
for environment in json.loads(environments):
    os.environ.update(environment)
    print(describe(name.encode(), kernels.encode()).decode())
"""
DEFAULT_ROOTS = ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"]


@pytest.fixture
def describe(tmp_path):
    """Describes a library under each environment in turn, all in one new process."""

    def run(kernels, *environments, name="cann"):
        environments = [{key: str(value) for key, value in e.items()} for e in environments]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "JAX_ACL"))}
        arguments = [str(library.path("handler")), name, kernels, json.dumps(environments)]
        process = subprocess.run(
            [sys.executable, "-c", ASK, *arguments],
            cwd=tmp_path,
            env=inherited | environments[0],
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, process.stderr
        found = [json.loads(line) | {"log": process.stderr} for line in process.stdout.splitlines()]
        return found[0] if len(found) == 1 else found

    return run


def build(path, *kernels, source="", links=()):
    """Compiles a library with both phases of each kernel, which are looked up but never called."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for kernel in kernels:
        source += f"void {kernel}GetWorkspaceSize(void) {{}} void {kernel}(void) {{}}\n"
    command = ["c++", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", "-Wl,--no-as-needed"]
    for link in links:
        command += [link, f"-Wl,-rpath,{Path(link).parent}"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def package(directory, *kernels, **options):
    return build(directory / "op_api/lib/libcust_opapi.so", *kernels, **options)


def install(root, *names):
    """Puts the emulator in `root` under these names of CANN's."""
    (root / "lib64").mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / "lib64" / name).symlink_to(library.path("emulator"))
    return root


def opened(description):
    return [Path(path).name for path in description["libraries"]]


@pytest.fixture
def root(tmp_path):
    return install(tmp_path / "cann", "libacl_rt.so", "libnnopbase.so")


@pytest.fixture
def tripwire(tmp_path):
    """C source for a library that creates the file `loaded` if it is ever loaded."""
    yield """
        #include <stdio.h>
        __attribute__((constructor)) static void mark(void) { fclose(fopen("loaded", "w")); }
    """
    assert not (tmp_path / "loaded").exists()


def test_split_layout_leaves_the_deprecated_libraries_alone(describe, root, tripwire):
    lib64 = root / "lib64"
    math = build(lib64 / "libopapi_math.so", "aclnnAcos")
    nn = build(lib64 / "libopapi_nn.so", "aclnnMseLoss", links=[math])
    cv = build(lib64 / "libopapi_cv.so", "aclnnResize", links=[math])
    build(lib64 / "libopapi.so", "aclnnMseLoss", source=tripwire)
    build(lib64 / "libascendcl.so", source=tripwire)
    found = describe("aclnnAcos aclnnMseLoss aclnnResize", {"ASCEND_HOME_PATH": root})
    assert found["error"] is None
    assert found["root"] == str(root)
    expected = {"aclnnAcos": math, "aclnnMseLoss": nn, "aclnnResize": cv}
    assert found["kernels"] == expected
    assert (found["soc"], found["chip"], found["devices"]) == ("Ascend910B1", "A2", 1)


def test_a_kernel_that_the_split_libraries_lack_comes_from_the_deprecated_one(describe, root):
    nn = build(root / "lib64/libopapi_nn.so", "aclnnMseLoss")
    whole = build(root / "lib64/libopapi.so", "aclnnMseLoss", "aclnnOld")
    found = describe("aclnnOld aclnnMseLoss aclnnNone", {"ASCEND_HOME_PATH": root})
    assert found["kernels"] == {"aclnnOld": whole, "aclnnMseLoss": nn, "aclnnNone": None}


def test_the_older_layout(describe, tmp_path):
    root = install(tmp_path / "latest", "libascendcl.so", "libnnopbase.so")
    whole = build(root / "lib64/libopapi.so", "aclnnMseLoss")
    train = build(root / "lib64/libaclnn_ops_train.so", "aclnnMseLoss", "aclnnMseLossBackward")
    found = describe("aclnnMseLoss aclnnMseLossBackward", {"ASCEND_HOME_PATH": root})
    assert found["error"] is None
    assert found["kernels"] == {"aclnnMseLoss": whole, "aclnnMseLossBackward": train}
    assert opened(found)[:3] == ["libascendcl.so", "libnnopbase.so", "libopapi.so"]


def test_custom_packages_come_first_in_the_vendors_order(describe, root, tmp_path):
    kernels = [f"aclnnKernel{i}" for i in range(5)]
    vendors = tmp_path / "opp/vendors"
    expected = [
        package(tmp_path / "z", *kernels[:1]),
        package(tmp_path / "a", *kernels[:2]),
        package(vendors / "second", *kernels[:3]),
        package(vendors / "first", *kernels[:4]),
        build(root / "lib64/libopapi_nn.so", *kernels),
    ]
    package(vendors / "unlisted", *kernels)
    (vendors / "config.ini").write_text("# installed\nload_priority=second,removed, first\r\n")
    environment = {
        "ASCEND_HOME_PATH": root,
        "ASCEND_OPP_PATH": vendors.parent,
        "ASCEND_CUSTOM_OPP_PATH": f"{tmp_path}/z::{tmp_path}/absent:{tmp_path}/a:",
    }
    found = describe(" ".join(kernels), environment)
    assert [found["kernels"][kernel] for kernel in kernels] == expected


def test_installed_vendors_are_searched_only_where_cann_would_find_their_binaries(describe, root):
    mine = package(root / "opp/vendors/mine", "aclnnMine")
    (root / "opp/vendors/config.ini").write_text("load_priority=mine\n")
    unset, given = describe(
        "aclnnMine", {"ASCEND_HOME_PATH": root}, {"ASCEND_OPP_PATH": root / "opp"}
    )
    assert (unset["kernels"], given["kernels"]) == ({"aclnnMine": None}, {"aclnnMine": mine})


def test_a_package_does_not_offer_the_kernels_it_only_links_to(describe, root, tmp_path):
    built_in = build(root / "lib64/libopapi_nn.so", "aclnnMseLoss")
    package(tmp_path / "a", "aclnnOther", links=[built_in])
    override = package(tmp_path / "b", "aclnnMseLoss")
    environment = {"ASCEND_HOME_PATH": root, "ASCEND_CUSTOM_OPP_PATH": f"{tmp_path}/a:{tmp_path}/b"}
    assert describe("aclnnMseLoss", environment)["kernels"] == {"aclnnMseLoss": override}


def test_a_broken_package_is_skipped_with_one_warning(describe, root, tmp_path):
    install(root, "libopapi_nn.so")
    broken = Path(package(tmp_path / "a"))
    broken.write_text("not a library")
    environment = {"ASCEND_HOME_PATH": root, "ASCEND_CUSTOM_OPP_PATH": tmp_path / "a"}
    found = describe("aclnnMseLoss aclnnHardshrink", environment)
    assert set(found["kernels"].values()) == {str(root / "lib64/libopapi_nn.so")}
    assert found["log"].count(f"{broken} could not be loaded") == 1


def test_a_package_of_another_user_is_not_loaded(describe, root, tmp_path, tripwire):
    foreign = package(tmp_path / "a", "aclnnMine", source=tripwire)
    try:
        os.chown(foreign, 12345, -1)
    except OSError:
        pytest.skip("only root can give a file away")
    environment = {"ASCEND_HOME_PATH": root, "ASCEND_CUSTOM_OPP_PATH": tmp_path / "a"}
    found = describe("aclnnMine", environment)
    assert found["kernels"] == {"aclnnMine": None}
    assert "belongs to neither this user nor root" in found["log"]


def test_the_emulator_takes_only_packages_linked_to_it(describe, tmp_path):
    package(tmp_path / "for_cann", "aclnnMine", "aclnnMseLoss")
    mine = package(tmp_path / "for_emulator", "aclnnMine", links=[library.path("emulator")])
    environment = {"ASCEND_CUSTOM_OPP_PATH": f"{tmp_path}/for_cann:{tmp_path}/for_emulator"}
    found = describe("aclnnMine aclnnMseLoss", environment, name="emulator")
    assert found["kernels"] == {"aclnnMine": mine, "aclnnMseLoss": str(library.path("emulator"))}
    assert "for_cann/op_api/lib/libcust_opapi.so is not linked to the emulator" in found["log"]


def test_a_missing_kernel_disables_only_itself_until_it_appears(describe, root, tmp_path):
    half = "void aclnnHalfGetWorkspaceSize(void) {}"
    built_in = build(root / "lib64/libopapi_nn.so", "aclnnMseLoss", source=half)
    late = package(tmp_path / "a", "aclnnLate")
    before, after = describe(
        "aclnnHalf aclnnLate aclnnMseLoss",
        {"ASCEND_HOME_PATH": root},
        {"ASCEND_CUSTOM_OPP_PATH": tmp_path / "a"},
    )
    assert before["error"] is None
    assert before["kernels"] == {"aclnnHalf": None, "aclnnLate": None, "aclnnMseLoss": built_in}
    assert after["kernels"] == before["kernels"] | {"aclnnLate": late}


def test_stubs_beside_the_real_libraries_are_ignored(describe, root, tripwire):
    devlib = root / "aarch64-linux/devlib"
    for name in ["libacl_rt.so", "libnnopbase.so", "libopapi_nn.so", "libopapi_math.so"]:
        build(devlib / name, "aclnnStub", source=tripwire)
    install(root, "libopapi_nn.so")
    found = describe("aclnnStub", {"ASCEND_HOME_PATH": root, "LD_LIBRARY_PATH": devlib})
    assert found["error"] is None
    assert found["kernels"] == {"aclnnStub": None}
    assert opened(found) == ["libacl_rt.so", "libnnopbase.so", "libopapi_nn.so"]


def test_a_link_to_the_stubs_is_refused(describe, tmp_path, tripwire):
    devlib = tmp_path / "x86_64-linux/devlib"
    build(devlib / "libacl_rt.so", source=tripwire)
    (tmp_path / "lib64").symlink_to(devlib)
    assert "link-time stubs" in describe("", {"ASCEND_HOME_PATH": tmp_path})["error"]


def test_a_stub_that_arrives_as_a_dependency_is_refused(describe, tmp_path):
    stub = build(tmp_path / "x86_64-linux/devlib/libstub.so", source="void aclInit(void) {}")
    build(tmp_path / "lib64/libascendcl.so", links=[stub])
    error = describe("", {"ASCEND_HOME_PATH": tmp_path})["error"]
    assert f"{stub} is one of CANN's link-time stubs" in error
    assert "LD_LIBRARY_PATH" in error


@pytest.mark.skipif(any(map(os.path.exists, DEFAULT_ROOTS)), reason="this machine has CANN")
def test_no_cann_says_where_it_looked_and_what_to_do(describe):
    found = describe("aclnnMseLoss", {})
    assert found["searched"] == DEFAULT_ROOTS
    for text in [*DEFAULT_ROOTS, "set_env.sh", 'jax_aclnn.backend("xla")']:
        assert text in found["error"]
    assert (found["root"], found["soc"], found["devices"]) == (None, None, 0)
    assert found["kernels"] == {"aclnnMseLoss": None}


def test_a_failed_load_is_tried_again_with_the_environment_as_it_is_then(describe, root, tmp_path):
    absent = tmp_path / 'ab"sent'
    build(tmp_path / "old/lib64/libascendcl.so", source="void aclInit(void) {}")
    install(tmp_path / "old", "libnnopbase.so")
    driver = build(tmp_path / "libascend_hal.so")
    build(tmp_path / "driverless/lib64/libacl_rt.so", links=[driver])
    os.remove(driver)
    roots = [absent, tmp_path / "old", tmp_path / "driverless", root]
    wrong, old, driverless, right = describe("", *({"ASCEND_HOME_PATH": r} for r in roots))
    assert wrong["searched"] == [str(absent)]
    assert f"{absent}, where ASCEND_HOME_PATH points" in wrong["error"]
    assert "libascendcl.so has no function aclGetRecentErrMsg" in old["error"]
    assert "libascend_hal.so" in driverless["error"]
    assert "driverless/set_env.sh" in driverless["error"]
    assert (right["error"], right["root"]) == (None, str(root))


def test_cann_with_no_npu_still_lists_its_kernels(describe, root):
    install(root, "libopapi_nn.so")
    found = describe("aclnnMseLoss", {"ASCEND_HOME_PATH": root, "JAX_ACLNN_EMULATOR_DEVICES": 0})
    assert "CANN sees no NPU" in found["error"]
    assert found["kernels"] == {"aclnnMseLoss": str(root / "lib64/libopapi_nn.so")}


def test_an_unknown_library_is_an_error(describe):
    assert '"cuda", not cann or emulator' in describe("", {}, name="cuda")["error"]
