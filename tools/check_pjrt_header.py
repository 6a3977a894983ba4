"""Check our declarations of PJRT's structs against the published header, by compiling both.

Usage: python tools/check_pjrt_header.py FOLDER, which holds xla/pjrt/c/ and the profiler's header
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

LOWERING = Path(__file__).parents[1] / "lowering"
OURS = "pjrt/api.h", "pjrt/profiler_api.h"
_ENUM_PREFIXES = {
    "Code": "PJRT_Error_Code_",
    "ElementType": "PJRT_Buffer_Type_",
    "ValueType": "PJRT_NamedValue_",
    "Extension_Type": "PJRT_Extension_Type_",
}


def _published_enumerator(enum: str, name: str) -> str:
    if enum == "Extension_Type":
        return _ENUM_PREFIXES[enum] + name[1:]
    spelt = name if enum == "ValueType" else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[1:]).upper()
    return _ENUM_PREFIXES[enum] + spelt


def claims(declarations: str) -> Iterator[str]:
    """C++ conditions: one for each version, enumerator, slot, and offset and size of a field."""
    yield "kMajorVersion == PJRT_API_MAJOR && kMinorVersion == PJRT_API_MINOR"
    yield "sizeof(PJRT_Api) == kFirstSlot + 8 * kSlotCount"
    for enum, body in re.findall(r"enum (\w+) : int \{(.*?)\};", declarations, re.DOTALL):
        for name in re.findall(r"(k\w+) =", body):
            yield f"int({name}) == int({_published_enumerator(enum, name)})"
    for struct, body in re.findall(r"struct (\w+) \{(.*?)\};", declarations, re.DOTALL):
        if struct == "Head":
            continue
        published = f"PJRT_{struct}"
        if "kSlot" in body:
            yield f"offsetof(PJRT_Api, {published}) == kFirstSlot + 8 * {struct}::kSlot"
            published += "_Args"
        elif struct.startswith("Profiler_") and struct != "Profiler_Extension":
            published = f"PLUGIN_{struct}" + "_Args" * (struct != "Profiler_Api")
        for field in re.findall(r"[ *](\w+);", re.sub(r".*kSlot.*|Head head;", "", body)):
            yield f"offsetof({struct}, {field}) == offsetof({published}, {field})"
            yield f"sizeof({struct}::{field}) == sizeof({published}::{field})"


def main(folder: str) -> int:
    conditions = list(claims("".join((LOWERING / name).read_text() for name in OURS)))
    source = [
        '#include "xla/pjrt/c/pjrt_c_api_profiler_extension.h"',
        *(f'#include "{name}"' for name in OURS),
        "using namespace jax_aclnn::pjrt;",
        "constexpr size_t kFirstSlot = 40;",
        *(f'static_assert({condition}, "{condition}");' for condition in conditions),
    ]
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-I",
        folder,
        "-I",
        str(LOWERING),
        "-xc++",
        "-",
    ]
    status = subprocess.run(command, input="\n".join(source), text=True).returncode
    print(f"{len(conditions)} claims about PJRT's structs {'FAILED' if status else 'hold'}")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
