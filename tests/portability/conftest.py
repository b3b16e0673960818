import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture(scope="session")
def private_build(tmp_path_factory):
    """Builds the core and the host back end with another compiler command. Returns the folder to import them from."""

    def build(compiler, includes, host="anygemm_cpu.backend:HostBackend"):
        site = tmp_path_factory.mktemp("site")
        for package in ("pyapi/anygemm", "collective_builder/anygemm_builder", "host_backend/anygemm_cpu"):
            shutil.copytree(ROOT / package, site / Path(package).name)
        (site / "anygemm-0.dist-info").mkdir()
        (site / "anygemm-0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: anygemm\nVersion: 0\n")
        (site / "anygemm-0.dist-info/entry_points.txt").write_text(f"[anygemm.backends]\nhost = {host}")

        folders = [f"-I{each}" for each in (*includes, *site.glob("*/include"))]
        command = [*compiler.split(), "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *folders]
        subprocess.run([*command, ROOT / "pyapi/native/module.cpp", "-o", site / "anygemm/_core.so"], check=True)
        library = site / "anygemm_cpu/libanygemm_cpu.so"
        subprocess.run([*command, ROOT / "host_backend/native/backend.cpp", "-o", library], check=True)
        return site

    return build
