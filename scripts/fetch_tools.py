"""Put the real components that the tests use into .tools/. Needs no root.

On Debian, servers come from the system's own mirror, with signatures checked and the system untouched.
Elsewhere Prometheus comes from its makers' releases, checked against the published sums. So does Alertmanager,
unless one is installed.
What cannot be had is named, and with CI=true that is a failure.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
RELEASES = "https://github.com/prometheus/{project}/releases/download/v{release}"


@dataclass(frozen=True)
class Tool:
    folder: str
    programs: tuple[str, ...]
    source: Callable[["Tool", Path], None]  # leaves the programs in the folder that it is given
    packages: tuple[str, ...] = ()
    suite: str = ""  # Debian's
    release: str = ""  # the makers', for other systems


def debian_mirror() -> str | None:
    sources = [Path("/etc/apt/sources.list"), *sorted(Path("/etc/apt/sources.list.d").glob("debian.*"))]
    for source in filter(Path.is_file, sources):
        if found := re.search(r"^(?:URIs:|deb)\s.*?(https?://\S+/debian)/?\s", source.read_text(), re.M):
            return found[1]
    return None


def from_debian(tool: Tool, work: Path) -> None:
    if not (KEYRING.exists() and debian_mirror()):
        if not tool.release:
            raise OSError("it is fetched only on Debian")
        return from_release(tool, work)
    (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {debian_mirror()} {tool.suite} main\n")
    for folder in ("lists/partial", "cache/archives/partial", "none"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    private = {
        "Dir::Etc::sourcelist": work / "sources.list",
        "Dir::Etc::sourceparts": work / "none",
        "Dir::State::lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work / "cache",
        "Acquire::Languages": "none",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in private.items())]
    run([*apt, "update"], work)
    run([*apt, "download", *tool.packages], work)
    for package in work.glob("*.deb"):
        run(["dpkg", "-x", package.name, "unpacked"], work)
    for program in (work / "unpacked/usr/bin").iterdir():
        program.rename(work / program.name.removeprefix("prometheus-"))


def installed_or_release(tool: Tool, work: Path) -> None:
    """Debian's Alertmanager cannot be merely unpacked, as it reads its templates from a folder of the system's."""
    found = [shutil.which(name) or shutil.which(f"prometheus-{name}") for name in tool.programs]
    if None in found:
        return from_release(tool, work)
    for name, path in zip(tool.programs, found, strict=True):
        (work / name).symlink_to(path)


def from_release(tool: Tool, work: Path) -> None:
    machine = platform.machine().lower()
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    name = f"{tool.programs[0]}-{tool.release}.{platform.system().lower()}-{machine}"
    base = RELEASES.format(project=tool.programs[0], release=tool.release)
    archive = work / f"{name}.tar.gz"
    with urllib.request.urlopen(f"{base}/{archive.name}", timeout=30) as response:
        archive.write_bytes(response.read())
    with urllib.request.urlopen(f"{base}/sha256sums.txt", timeout=30) as response:
        sums = response.read().decode()
    if f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}" not in sums:
        raise OSError(f"{archive.name} does not match its published checksum")
    with tarfile.open(archive) as tar:
        for program in tool.programs:
            (work / program).write_bytes(tar.extractfile(f"{name}/{program}").read())
            (work / program).chmod(0o755)


def from_conda_forge(tool: Tool, work: Path) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise OSError("it needs micromamba, mamba or conda")
    channel = ("--override-channels", "-c", "conda-forge")
    run([conda, "create", "-q", "-y", "-p", str(work / "env"), *channel, *tool.packages], work)
    for program in tool.programs:
        (work / "env/bin" / program).rename(work / program)


def from_wheel(tool: Tool, work: Path) -> None:
    run([sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *tool.packages], work)
    for archive in work.glob("*.whl"):
        with zipfile.ZipFile(archive) as wheel:
            for member in map(Path, wheel.namelist()):
                if member.name in tool.programs:
                    (work / member.name).write_bytes(wheel.read(member.as_posix()))
                    (work / member.name).chmod(0o755)


def from_npm(tool: Tool, work: Path) -> None:
    (work / "package.json").write_text("{}")
    run(["npm", "install", "--ignore-scripts", "--legacy-peer-deps", "--no-audit", *tool.packages], work)


def from_lock_file(tool: Tool, work: Path) -> None:
    for name in ("package.json", "package-lock.json"):
        shutil.copy(TOOLS.parent / tool.packages[0] / name, work)
    run(["npm", "ci", "--ignore-scripts", "--legacy-peer-deps", "--no-audit"], work)


def run(command: list[str], directory: Path) -> None:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise OSError(f"{Path(command[0]).name} failed: {done.stderr.strip()[-300:]}")


PROMETHEUS = ("prometheus", "promtool")
ALERTMANAGER = ("alertmanager", "amtool")
GRAFANA = ("@grafana/schema@13.2.3", "@grafana/data@13.2.3")
WANTED = (
    Tool("prometheus-2", PROMETHEUS, from_debian, ("prometheus",), "bookworm", "2.42.0"),
    Tool("prometheus-3", PROMETHEUS, from_debian, PROMETHEUS, "forky", "3.5.0"),
    Tool("alertmanager", ALERTMANAGER, installed_or_release, release="0.28.1"),
    Tool("node-exporter", ("node-exporter",), from_debian, ("prometheus-node-exporter",), "bookworm"),
    Tool("victoria-metrics", ("victoria-metrics",), from_debian, ("victoria-metrics",), "trixie"),
    Tool("rotel", ("rotel-agent",), from_wheel, ("rotel==0.0.1a15",)),
    Tool(
        "kubernetes",
        ("helm", "kubectl", "kube-apiserver", "kube-controller-manager", "etcd", "docker-compose"),
        from_conda_forge,
        ("kubernetes-helm", "kubernetes-server", "kubernetes-client", "etcd", "docker-compose"),
    ),
    Tool(
        "grafana-schema",
        ("node_modules",),
        from_npm,
        (*GRAFANA, "typescript@5", "jsdom@24", "react@19", "react-dom@19"),
    ),
)
# With --slow. It is over 500 MB.
FOR_SLOW_TESTS = (Tool("grafana-render", ("node_modules",), from_lock_file, ("tests/grafana/render",)),)


def fetch(tool: Tool) -> None:
    with tempfile.TemporaryDirectory(dir=TOOLS) as temporary:
        work = Path(temporary)
        tool.source(tool, work)
        (work / "ready").mkdir()
        for program in tool.programs:
            ready = (work / program).rename(work / "ready" / program)
            if ready.is_file():  # one that was built for a newer system fails here
                run([str(ready), "--help"], work)
        (work / "ready").rename(TOOLS / tool.folder)


def main() -> int:
    TOOLS.mkdir(exist_ok=True)
    missing = False
    for tool in (*WANTED, *(FOR_SLOW_TESTS if "--slow" in sys.argv else ())):
        if (TOOLS / tool.folder).exists():
            continue
        print(f"Fetching {tool.folder} into .tools/", flush=True)
        try:
            fetch(tool)
        except (OSError, KeyError, subprocess.SubprocessError, tarfile.TarError) as error:
            missing = True
            print(
                f"LEFT OUT: {tool.folder} ({error}). The tests that need it are skipped. "
                f"To run them, put {', '.join(tool.programs)} in .tools/{tool.folder}/."
            )
    return int(missing and os.environ.get("CI") == "true")


if __name__ == "__main__":
    sys.exit(main())
