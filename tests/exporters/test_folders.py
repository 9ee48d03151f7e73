"""The outputs that are files: Prometheus's file_sd, and node_exporter's textfile."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import yaml

from gradlens_otel import catalog
from gradlens_otel_exporters.outputs.folders import SharedFile
from tests.exporters.staged import STALL, every_metric
from tests.support.stack import Stack
from tests.support.tools import ROOT, running, tool, wait_for
from tests.support.web import Scrape, answers, free_port, scrape


def test_prometheus_finds_each_rank_through_the_folder(start, tmp_path):
    folder = tmp_path / "not" / "yet"
    ranks = [start(file_sd=folder, rank=rank) for rank in range(2)]
    [job] = yaml.safe_load((ROOT / "deploy/slurm/prometheus.yml").read_text())["scrape_configs"]
    [discovery] = job["file_sd_configs"]
    discovery["files"] = [str(folder / os.path.basename(pattern)) for pattern in discovery["files"]]
    with closing(Stack(tmp_path, ports=0, more_jobs=[job])) as stack:
        wait_for(lambda: len(stack.query(str(catalog.STEP))) == 2)
        found = {one["metric"]["rank"]: one["metric"]["instance"] for one in stack.query(str(catalog.STEP))}
    assert found == {str(rank): urlsplit(run.url).netloc for rank, run in enumerate(ranks)}
    for run in ranks:
        run.close()
    assert not list(folder.iterdir())


def test_an_endpoint_on_every_address_is_announced_by_host_name(start, tmp_path):
    run = start(file_sd=tmp_path, host="0.0.0.0")
    [file] = wait_for(lambda: list(tmp_path.glob("*.json")))
    assert json.loads(file.read_text())[0]["targets"] == [f"localhost:{urlsplit(run.url).port}"]
    assert file.stat().st_mode & 0o777 == 0o644


def test_only_stale_entries_of_ours_are_cleaned_up(start, tmp_path):
    killed, alive = (SharedFile(tmp_path, name, ".json", 0) for name in ("node1-19640", "node2-19640"))
    killed.write(b"[]")
    alive.write(b"[]")
    (users := tmp_path / "gradlens-static.json").write_text("[]")
    for old in (killed.path, users):
        os.utime(old, (time.time() - 700,) * 2)
    run = start(file_sd=tmp_path)
    wait_for(lambda: not killed.path.exists())
    run.close()
    assert set(tmp_path.iterdir()) == {alive.path, users}


def test_a_reader_never_sees_half_a_file(tmp_path):
    file = SharedFile(tmp_path, "../a/run \udcff" * 40, ".prom", 60)
    file.write(b"a" * 200_000)
    assert file.path.parent == tmp_path
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [file.write(b"b" * 200_000) for _ in range(100)])
        while not writing.done():
            assert len(file.path.read_bytes()) == 200_000


@pytest.mark.parametrize("output", ["file_sd", "textfile"])
def test_a_folder_that_cannot_be_written_warns_once_and_may_come_back(start, tmp_path, caplog, output):
    (tmp_path / "folder").touch()
    run = start(**{output: tmp_path / "folder"})
    guard = run.health.guard(output)
    wait_for(lambda: guard.status.reason == "errors")
    (tmp_path / "folder").unlink()
    run.open(STALL)
    wait_for(lambda: not guard.status.reason)
    assert len(list((tmp_path / "folder").iterdir())) == len(caplog.records) == 1


def test_node_exporter_serves_the_files_of_two_ranks(start, tmp_path):
    folder, url = tmp_path / "textfile", f"http://127.0.0.1:{free_port()}"
    ranks = [start(serve=False, textfile=folder, rank=rank, series=every_metric()) for rank in range(2)]
    flags = [
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
    ]
    command = [tool("node-exporter", "node-exporter"), f"--web.listen-address={url[7:]}", *flags]
    with running(command, tmp_path / "node.log", lambda: answers(url)):
        for run in ranks:
            run.took([0.1])
            run.open(STALL)
        wait_for(lambda: len(scrape(url).find(catalog.INCIDENT_INFO, kind="stall")) == 2)
        live = scrape(url)
        ranks[1].close("stopped")
        ended = scrape(url)
    assert live.value("node_textfile_scrape_error") == 0
    assert "train.py" not in live.text
    for metric in (*every_metric(), f"{catalog.STEP_DURATION}_count"):
        assert set(live.by("rank", metric)) == {"0", "1"}
    assert ended.by("rank", catalog.RUN_STATE, state="stopped") == {"0": 0, "1": 1}
    assert set(ended.by("rank", catalog.LOSS)) == set(ended.by("rank", catalog.INCIDENT_ACTIVE)) == {"0"}


def test_a_fault_that_ends_the_run_stays_in_the_textfile_for_the_linger(start, tmp_path):
    run = start(serve=False, textfile=tmp_path, linger=2.5)
    [file] = wait_for(lambda: list(tmp_path.glob("*.prom")))
    run.open(STALL)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run.close, "failed")
        wait_for(lambda: Scrape(file.read_text()).value(catalog.RUN_STATE, state="failed"))
        assert Scrape(file.read_text()).value(catalog.INCIDENT_ACTIVE) == 1
    assert Scrape(file.read_text()).value(catalog.INCIDENT_ACTIVE) is None
