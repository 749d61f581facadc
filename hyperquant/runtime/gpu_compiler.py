"""Finds out whether Quark can build its kernels for this machine's GPU, before it tries."""

from importlib.util import find_spec
from pathlib import Path

import torch

from hyperquant.core.errors import Problem


def missing_gpu_compiler() -> Problem | None:
    """What to install, if torch sees a GPU and finds no nvcc or hipcc for it. Importing Quark would then fail."""
    if not torch.cuda.is_available() or _quark_has_built_kernels():
        return None
    from torch.utils import cpp_extension

    if torch.version.hip:
        compiler = "hipcc"
        home = cpp_extension.ROCM_HOME
        release = ".".join(torch.version.hip.split(".")[:2])
        install = (
            f"Install the HIP SDK of ROCm {release} (`apt install rocm-hip-sdk`), or name its folder in ROCM_HOME."
        )
        hiding = "HIP_VISIBLE_DEVICES"
    elif torch.version.cuda:
        compiler = "nvcc"
        home = cpp_extension.CUDA_HOME
        package = f"cuda-toolkit-{torch.version.cuda.replace('.', '-')}"
        install = f"Install CUDA {torch.version.cuda} (`apt install {package}`), or name its folder in CUDA_HOME."
        hiding = "CUDA_VISIBLE_DEVICES"
    else:
        return None
    if home and Path(home, "bin", compiler).exists():
        return None
    message = f"Where torch sees a GPU, Quark builds its kernels with {compiler}, which was not found."
    return Problem(compiler, message, f"{install} To work on the CPU instead, set {hiding}=-1.")


def _quark_has_built_kernels() -> bool:
    """PyPI's wheel has none, but one that was built for a machine may."""
    quark = find_spec("quark")
    if quark is None or quark.origin is None:
        return False
    return any(Path(quark.origin).parent.glob("torch/kernel/hw_emulation/**/*.so"))
