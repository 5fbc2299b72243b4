"""Sources as people write them: the usual headers, host code, and errors by the hundred."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from aiogpu import CompileError, Module

C_HEADERS = ("stdint", "stddef", "stdio", "stdlib", "string", "math", "float", "limits", "assert")
VALUES = {
    "sizeof({std}int16_t) + {std}uint8_t(257)": 3,
    "UINT32_MAX": 2**32 - 1,
    "INT_MIN": -(2**31),
    "FLT_MAX": float(np.finfo("f4").max),
    "DBL_EPSILON": 2**-52,
    "FLT_TRUE_MIN": 2**-149,
    "M_PI": math.pi,
    "-INFINITY": -math.inf,
    "{std}isnan(NAN)": 1,
    "{std}sqrt(6.25f) + {std}abs(-0.5)": 3,
    "sizeof(char[offsetof(Pair, second)]) + sizeof({std}size_t)": 16,
}
WHOLE_PROGRAM = """#include <iostream>
__global__ void k(float* x) { x[0] = 1; }  /* not main()
    nor this <<< */
int main() {
  float* x;
  cudaMalloc(&x, 4);
  k<<<1, 1>>>(x);
}
"""


@pytest.fixture(params=["cpu", "nvrtc"])
def failure(request):
    """Gives the error from compiling a text."""

    def failure(text):
        module = Module(text)
        if request.param == "cpu":
            with pytest.raises(CompileError) as caught:
                request.getfixturevalue("cpu_rig").library.load(module)
        else:
            request.getfixturevalue("cupy")
            with pytest.raises(CompileError) as caught:
                module.ptx("sm_80")
        return caught.value

    return failure


def using_c_headers(spelling, std):
    includes = "".join(f"#include <{spelling.format(name)}>\n" for name in C_HEADERS)
    body = "".join(f"*out++ = {expression.format(std=std)};\n" for expression in VALUES)
    return Module(
        f"{includes}#include <cuda.h>\nstruct Pair {{ char first; double second; }};\n"
        f"__global__ void k(double* out) {{ assert(out); {body} }}"
    )


SPELLINGS = pytest.mark.parametrize(("spelling", "std"), [("{}.h", ""), ("c{}", "std::")])


@SPELLINGS
def test_the_c_headers_give_the_right_values(rig, spelling, std):
    out = np.zeros(len(VALUES))
    rig.run(rig.library.function(using_c_headers(spelling, std)["k"]), out)
    assert out.tolist() == [*VALUES.values()]


@SPELLINGS
def test_nvrtc_takes_the_c_headers(cupy, spelling, std):
    assert ".entry" in using_c_headers(spelling, std).ptx("sm_80")


def test_a_users_own_header_wins_over_ours(rig, tmp_path):
    (tmp_path / "math.h").write_text("#define MINE 5")
    text = "#include <math.h>\n__global__ void k(int* out) { *out = MINE; }"
    assert rig.answer(Module(text, include_dirs=[tmp_path])["k"]) == 5


def test_a_forced_include_sees_every_macro_option(rig, tmp_path):
    (tmp_path / "first.h").write_text("enum { kValue = VALUE };")
    options = ["--pre-include=first.h", "-DVALUE=6"]
    text = "__global__ void k(int* out) { *out = kValue; }"
    assert rig.answer(Module(text, options=options, include_dirs=[tmp_path])["k"]) == 6


def test_tensor_core_headers_compile(cupy):
    text = """#include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void k(float* out) {
          fragment<accumulator, 16, 16, 16, float> sum;
          fill_fragment(sum, 1.f);
          store_matrix_sync(out, sum, 16, mem_row_major);
        }"""
    assert "wmma.store" in Module(text).ptx("sm_80")


CUB_AND_THRUST = """
#include <math.h>
#include <cub/cub.cuh>
#include <thrust/complex.h>
#include <thrust/functional.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/pair.h>
#include <thrust/tuple.h>
__global__ void k(int* out) {
  const int sum = cub::BlockReduce<int, 64>().Sum(thrust::counting_iterator<int>(1)[threadIdx.x]);
  if (threadIdx.x == 0) *out = sum * thrust::norm(thrust::complex<float>(3, 4));
}"""


@pytest.mark.slow
def test_the_documented_cub_and_thrust_headers_compile(cupy):
    assert "bar.sync" in Module(CUB_AND_THRUST).ptx("sm_80")


@pytest.mark.gpu
def test_cub_and_thrust_run(cuda_rig):
    out = np.zeros(1, "i4")
    cuda_rig.run(cuda_rig.library.function(Module(CUB_AND_THRUST)["k"]), out, threads=64)
    assert out[0] == sum(range(65)) * 25


@pytest.mark.slow
def test_thrusts_algorithms_are_refused_with_the_alternative(cupy):
    with pytest.raises(CompileError, match=r"<thrust/sort\.h>.*cub::Block"):
        Module("#include <thrust/sort.h>").ptx("sm_80")


def test_a_whole_program_gets_one_short_message(failure):
    error = pickle.loads(pickle.dumps(failure(WHOLE_PROGRAM)))
    assert "(main() at line 4, cudaMalloc() at line 6, a <<<...>>> launch at line 7)" in str(error)
    assert "\n" not in str(error)
    assert "iostream" in error.log


def test_host_code_that_is_switched_off_is_not_blamed(failure):
    text = f"#ifndef __CUDACC_RTC__\n{WHOLE_PROGRAM}#endif\n__global__ void f() {{ nowhere; }}"
    message = str(failure(text))
    assert "nowhere" in message
    assert "host code" not in message


@pytest.mark.parametrize(
    ("header", "advice"),
    [
        ("<vector>", "<vector> is for host code"),
        ("<unistd.h>", "<unistd.h> is for host code"),
        ("<type_traits>", "Use <cuda/std/type_traits>"),
        ('"mine.cuh"', "directory of mine.cuh in include_dirs="),
    ],
)
def test_a_missing_header_gets_advice_that_cures_it(failure, header, advice):
    message = str(failure(f"#include {header}"))
    assert advice in message
    assert ("include_dirs" in message) == ("include_dirs" in advice)


def test_a_long_log_is_cut_in_the_message_from_its_first_error(failure):
    warnings = "".join(
        f"[[deprecated]] void noise_{i}() {{}} __global__ void w{i}() {{ noise_{i}(); }}\n"
        for i in range(40)
    )
    errors = "".join(f"__global__ void k{i}() {{ absent_{i}(); }}\n" for i in range(40))
    error = failure(warnings + errors)
    assert len(str(error).splitlines()) < 35
    assert "absent_0" in str(error)
    assert "absent_39" not in str(error)
    assert "noise_0" in error.log
    assert "absent_39" in error.log


@pytest.mark.slow
def test_a_read_only_home_works_or_names_the_setting(device, tmp_path):
    code = f"""
import asyncio, numpy as np, aiogpu
async def main():
    async with aiogpu.Runtime({device!r}) as gpu:
        x = await gpu.zeros(1, "i4")
        module = aiogpu.Module("__global__ void k(int* x) {{ *x = 5; }}")
        await gpu.launch(module["k"], (x,), size=1)
        print(await gpu.download(x))
try:
    asyncio.run(main())
except aiogpu.AiogpuError as error:
    print(error)"""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}

    def output(**more):
        variables = environment | {"HOME": "/proc/absent"} | more  # not even root can write there
        return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)

    if device == "cpu":
        assert output() == "[5]\n"
    else:
        assert "Set CUPY_CACHE_DIR" in output()
        assert output(CUPY_CACHE_DIR=str(tmp_path)) == "[5]\n"


def test_an_include_guard_hides_no_host_code(failure):
    error = failure(f"#ifndef K_CU\n#define K_CU\n{WHOLE_PROGRAM.partition('>')[2]}#endif\n")
    assert "host code" in str(error)
