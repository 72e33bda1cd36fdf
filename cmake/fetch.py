"""fetch.py NAME FOLDER: unpacks the pinned release of a library that the machine lacks, as a prefix."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rattler import Gateway
from rattler.networking import Client
from rattler.package_streaming import download_and_extract

CONDA_FORGE = {
    "cli11": "cli11 ==2.3.2 hcb278e6_0",
    "fmt": "fmt ==9.1.0 h924138e_0",
    # Later releases are minizip-ng, which needs OpenSSL and four compression libraries.
    "minizip": "minizip ==1.2 hfc55251_2",
    "nlohmann_json": "nlohmann_json ==3.11.2 h27087fc_0",
    "onnxruntime": "onnxruntime-cpp ==1.24.2 hc421db2_0_cpu",
    # The builds of one minor version share an ABI, unless they are for debugging or free threading.
    "python": f"python[version='3.{sys.version_info.minor}.*', build='^h[0-9a-f]+_[0-9]+_cp(ython|[0-9]+)$']",
    "xxhash": "xxhash ==0.8.2 hd590300_0",
    "zlib": "zlib ==1.3.1 hb9d3cd8_2",
}
# The OpenStreetMap project that maintains protozero ships it with the source of its Python package.
OSMIUM = "osmium==4.3.2 --hash=sha256:bea7aa809d41659ad29c7b4627ce7e1af4d420d03db45b3a4211cb6192b6926f"


async def from_conda_forge(spec: str, scratch: Path) -> Path:
    found = await Gateway(scratch / "index").query(["conda-forge"], ["linux-64"], [spec], recursive=False)
    records = [record for group in found for record in group]
    if not records:
        sys.exit(f"conda-forge has no {spec}")
    record = max(records, key=lambda each: each.version)
    await download_and_extract(Client.default_client(), record.url, scratch / "prefix", record.sha256)
    return scratch / "prefix"


def protozero(scratch: Path) -> Path:
    (scratch / "wanted.txt").write_text(OSMIUM)
    download = ["download", "--quiet", "--no-deps", "--no-binary=osmium", "--requirement=wanted.txt"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
    shutil.unpack_archive(next(scratch.glob("osmium-*.tar.gz")), scratch)
    return next(scratch.glob("osmium-*/contrib/protozero"))


def fetch(name: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if name == "protozero":
            protozero(Path(scratch)).rename(folder)
        else:
            asyncio.run(from_conda_forge(CONDA_FORGE[name], Path(scratch))).rename(folder)


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
