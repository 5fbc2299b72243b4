"""Host arrays that are not NumPy's, and what it takes to have PyTorch stay optional."""

import subprocess
import sys

import numpy as np
import pytest
from support.arrays import ints, listed
from support.external_work import DlpackOnly
from support.kernels import affine

from aiogpu import ArgumentError

pytestmark = pytest.mark.anyio


class HostInterfaceOnly:
    def __init__(self, array):
        self._array, self.__array_interface__ = array, array.__array_interface__


@pytest.mark.parametrize("wrap", [DlpackOnly, HostInterfaceOnly, memoryview])
async def test_a_foreign_host_array_is_read_and_written_in_place(gpu, wrap):
    host = ints(8)
    await gpu.launch(affine, (wrap(host[::2]), -1, 0, 4), size=4)
    assert host.tolist() == [0, 1, -2, 3, -4, 5, -6, 7]
    device = await gpu.upload(wrap(host[:3]))
    assert await listed(gpu, device) == [0, 1, -2]
    await gpu.download(device, out=wrap(host[5:]))
    np.testing.assert_array_equal(host[5:], [0, 1, -2])


@pytest.mark.slow
def test_pytorch_is_never_imported(device, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = f"""
import asyncio, sys
sys.path.insert(0, {str(tmp_path)!r})
import aiogpu

async def main():
    async with aiogpu.Runtime({device!r}) as gpu:
        print(await gpu.run(len, await gpu.upload(b"four")))

asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.returncode) == ("4\n", 0), done.stderr


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="cannot ask for no copy")
async def test_an_array_that_is_exported_only_as_a_copy_is_not_written(gpu):
    class Copying(DlpackOnly):
        def __dlpack__(self, *, copy=None, **options):
            if copy is False:
                raise BufferError("it is compressed")
            return super().__dlpack__(copy=True, **options)

    device = await gpu.upload(Copying(ints(4)))
    assert await listed(gpu, device) == [0, 1, 2, 3]
    with pytest.raises(ArgumentError, match="as a copy"):
        await gpu.launch(affine, (Copying(ints(4)), 2, 0, 4), size=4)
    with pytest.raises(ArgumentError, match="as a copy"):
        gpu.download(device, out=Copying(ints(4)))
