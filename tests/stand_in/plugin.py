"""`pytest -p tests.stand_in.plugin -m accelerator` runs the accelerator tests on a device that lives in host memory.

Registering a backend changes the whole process, so the other tests run without it. It needs g++.
"""

import ctypes
import hashlib
import subprocess
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils import backend_registration

NAME = "standin"
SOURCE = Path(__file__).with_name("backend.cpp")


class Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        pass


def built():
    root = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = SOURCE.parents[2] / ".pytest_cache" / f"stand-in-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(".partial")
        linking = [f"-L{root}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{root}/lib"]
        command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", SOURCE, "-o", partial, f"-I{root}/include", *linking]
        subprocess.run(command, check=True)
        partial.rename(library)
    return library


def copy_storage(self, other, *args, plain=torch.UntypedStorage.copy_, **options):
    if NAME not in (self.device.type, other.device.type):
        return plain(self, other, *args, **options)
    ctypes.memmove(self.data_ptr(), other.data_ptr(), self.nbytes())
    return self


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
ctypes.CDLL(str(built()))
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
torch.autograd.set_multithreading_enabled(False)
torch.UntypedStorage.copy_ = copy_storage
KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")  # as between the CPU and CUDA
