"""Readies a virtual environment for `make test-gpu`, or exits with what to do. It needs only the standard library."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROCM_DRIVER = Path("/dev/kfd")
OTHER_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # The second is that of Windows' Linux.
_FOLDER_OF_A_GPUS_TORCH = """
import pathlib, torch
assert torch.cuda.device_count()
print(pathlib.Path(torch.__file__).parent.parent)
"""


def folder_of_a_gpus_torch(python):
    """The folder of packages in which this Python has a torch that sees a GPU, or None."""
    found = subprocess.run([python, "-c", _FOLDER_OF_A_GPUS_TORCH], capture_output=True, text=True, check=False)
    if found.returncode:
        return None
    return found.stdout.splitlines()[-1]


def borrow_torch(python, folder):
    """Lets the environment of `python` import from `folder` whatever it lacks itself."""
    question = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = subprocess.check_output([python, "-c", question], text=True).strip()
    Path(packages, "borrowed-torch.pth").write_text(folder + "\n")


def install_hyperquant(venv, keep_torch):
    """Installs the tested versions, but with `keep_torch` leaves the torch that is there."""
    versions = []
    for line in (ROOT / "tested-versions.txt").read_text().splitlines():
        if not (keep_torch and line.startswith("torch==")):
            versions.append(line)
    constraints = venv / "constraints.txt"
    constraints.write_text("\n".join(versions))
    print(f"Installing hyperquant and its dependencies into {venv}. The first time, this takes a few minutes.")
    words = [venv / "bin/python", "-m", "pip", "install", "--quiet", "--constraint", constraints, "--editable", ROOT]
    if subprocess.run(words, check=False).returncode:
        sys.exit("pip failed. hyperquant needs Python 3.11 to 3.13, which `make test-gpu PYTHON=PATH` names.")


def how_to_install_torch(venv):
    return (
        "Take the index URL for your version of CUDA or ROCm from https://pytorch.org/get-started/locally/, and run:\n"
        f"    {venv}/bin/pip install --force-reinstall torch --index-url URL\n"
        "    make test-gpu"
    )


def main(venv):
    if not any(driver.exists() for driver in (ROCM_DRIVER, *OTHER_DRIVERS)):
        sys.exit("No GPU: this machine has no driver from NVIDIA or AMD. `make test` runs on a stand-in for one.")
    python = venv / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)

    has_torch = folder_of_a_gpus_torch(python) is not None
    if not has_torch:
        folder = folder_of_a_gpus_torch(sys.executable)
        if folder:
            borrow_torch(python, folder)
            has_torch = True
    # A machine with NVIDIA's GPU may have AMD's driver too, for its processor's graphics.
    if not has_torch and not any(driver.exists() for driver in OTHER_DRIVERS):
        sys.exit(f"AMD's GPUs need torch's ROCm build, and none here sees a GPU.\n{how_to_install_torch(venv)}")
    install_hyperquant(venv, keep_torch=has_torch)
    if folder_of_a_gpus_torch(python) is None:
        sys.exit(f"The torch in {venv} sees no GPU. It may be too new for the driver.\n{how_to_install_torch(venv)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
