"""The kernels without PyTorch: under sanitizers, on instruction sets that this CPU may lack, and for other
operating systems."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"),
        reason="the cross tools are for x86-64 Linux",
    ),
]


def need(found, package):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs: apt-get install {package}")


def run(tool, *arguments):
    done = subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build(folder, flags, *settings):
    need(shutil.which("cmake"), "cmake")
    driver = f"-DSTOW_DRIVER={HERE / 'driver.cpp'}"
    run("cmake", "-S", KERNELS, "-B", folder, driver, f"-DCMAKE_CXX_FLAGS=-pthread {flags}", *settings)
    run("cmake", "--build", folder, "--parallel", 2)
    return folder / "driver"


def paths_passed(output):
    refused, paths = re.fullmatch(r"refused (\d+) wrong sizes\npassed: (.*)\n", output).groups()
    assert int(refused) > 0
    return sorted(paths.split())


def test_x86_paths_under_sanitizers(tmp_path):
    need(Path("/usr/include/simde").exists(), "libsimde-dev")
    need(shutil.which("g++"), "g++")
    checks = "-fsanitize=address,alignment,signed-integer-overflow -fno-sanitize-recover=all"
    # Inline checks in the unrolled kernels would take minutes to compile.
    quick = "-fno-sanitize-address-use-after-scope --param asan-instrumentation-with-call-threshold=0"
    driver = build(tmp_path, f"-Og {checks} {quick}", "-DSTOW_EMULATE_AVX512=ON", "-DCMAKE_CXX_COMPILER=g++")
    assert paths_passed(run(driver, 24)) == ["amx", "avx2", "avx512_vnni", "scalar"]


def test_arm_paths_under_qemu(tmp_path):
    need(
        shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++"),
        "qemu-user g++-aarch64-linux-gnu",
    )
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    driver = build(tmp_path, "-O2 -static", *cross, "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++")
    assert paths_passed(run("qemu-aarch64", "-cpu", "max", driver, 24)) == ["neon_dot", "neon_i8mm", "scalar"]
    assert paths_passed(run("qemu-aarch64", "-cpu", "neoverse-n1", driver, 2)) == ["neon_dot", "scalar"]
    assert paths_passed(run("qemu-aarch64", "-cpu", "cortex-a53", driver, 2)) == ["scalar"]


def test_one_build_runs_on_older_x86_cpus(tmp_path):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    # Without optimization nothing is inlined, so code shared by mistake with a wider path would be hit.
    driver = build(tmp_path, "-O0")
    assert paths_passed(run("qemu-x86_64", "-cpu", "Nehalem", driver, 2)) == ["scalar"]
    assert paths_passed(run("qemu-x86_64", "-cpu", "Haswell", driver, 2)) == ["avx2", "scalar"]


def test_the_windows_library_needs_only_the_system_and_exports_its_functions(tmp_path):
    compiler = "x86_64-w64-mingw32-g++-posix"
    need(shutil.which(compiler), "g++-mingw-w64-x86-64-posix")
    # The vector paths take long to compile, and ask nothing of the system. So they are only parsed.
    parsing = ["-std=c++17", "-fsyntax-only", "-DSTOW_X86", "-march=haswell"]
    run(compiler, *parsing, KERNELS / "paths.cpp", KERNELS / "avx2.cpp")
    target = [
        "-DCMAKE_SYSTEM_NAME=Windows",
        "-DCMAKE_SYSTEM_PROCESSOR=any",
        f"-DCMAKE_CXX_COMPILER={compiler}",
    ]
    run("cmake", "-S", KERNELS, "-B", tmp_path, *target, "-DCMAKE_CXX_FLAGS=-O0 -Werror")
    run("cmake", "--build", tmp_path, "--parallel", 2)
    run("cmake", "--install", tmp_path, "--prefix", tmp_path)
    tables = run("x86_64-w64-mingw32-objdump", "-p", tmp_path / "torchstow" / "libtorchstow_kernels.dll")
    assert set(re.findall(r"DLL Name: (\S+)", tables)) == {"KERNEL32.dll", "msvcrt.dll"}
    declared = re.findall(r"^STOW_EXPORT .*?(torchstow_\w+)\(", (KERNELS / "binding.cpp").read_text(), re.M)
    assert set(re.findall(r"\] (torchstow_\w+)", tables)) == set(declared) != set()


@pytest.mark.parametrize("source", ["binding.cpp", "paths.cpp", "neon.cpp"])
def test_clang_compiles_it_for_apple_silicon(source, tmp_path, monkeypatch):
    """Nothing is linked, for which zig would first spend minutes on the C++ library."""
    if not importlib.util.find_spec("ziglang"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs: pip install ziglang")
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path))
    flags = ["--target=aarch64-macos", "-std=c++17", "-DSTOW_ARM", "-Wall", "-Wextra", "-Werror"]
    quick = ["-O0", "-g0", "-fno-sanitize=all", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
    run(
        sys.executable,
        "-m",
        "ziglang",
        "c++",
        *flags,
        *quick,
        "-c",
        KERNELS / source,
        "-o",
        tmp_path / "x.bc",
    )
    assert b"apple-macos" in (tmp_path / "x.bc").read_bytes()
