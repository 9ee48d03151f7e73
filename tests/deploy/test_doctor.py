import json
import socket
from contextlib import closing

import pytest
from click.testing import CliRunner

from gradlens_otel.cli import main
from tests.exporters.staged import StagedRun
from tests.support.stack import Stack
from tests.support.tools import wait_for
from tests.support.web import free_port


def doctor(*arguments, **environment):
    """The checks that are not ok, each as its status, detail and fix."""
    environment = {"GRADLENS_PORT": "0"} | environment
    done = CliRunner().invoke(main, ["doctor", "--json", *arguments], env=environment, catch_exceptions=False)
    results = json.loads(done.stdout)
    assert done.exit_code == any(result["status"] == "failed" for result in results)
    assert all(bool(result["fix"]) is (result["status"] != "ok") for result in results)
    return {
        one["check"]: "{status}: {detail} {fix}".format(**one) for one in results if one["status"] != "ok"
    }


def test_a_sound_set_up_passes_every_check(stack):
    with closing(StagedRun("sound", port=stack.take_port())) as run:
        wait_for(lambda: stack.query('gradlens_step{run="sound"}'))
        assert (
            doctor("--endpoint", f"{run.url}/metrics", "--prometheus", stack.url.removeprefix("http://"))
            == {}
        )
        printed = (
            CliRunner().invoke(main, ["doctor", "--endpoint", run.url, "--prometheus", stack.url]).output
        )
    assert "run sound, rank 0, is running at step 7" in printed
    assert "alerts are loaded" in printed


def test_a_run_that_is_not_a_target_fails_though_others_are_scraped(stack):
    with closing(StagedRun("seen", port=stack.take_port())), closing(StagedRun("unseen")) as run:
        wait_for(lambda: stack.query('gradlens_step{run="seen"}'))
        found = doctor("--endpoint", run.url, "--prometheus", stack.url)
    assert list(found) == ["scraping"]
    assert "Add the address to a scrape job" in found["scraping"]


def test_a_missing_token_is_named_on_both_sides(stack):
    with closing(StagedRun("locked", port=stack.take_port(), token="sesame")) as run:
        assert "Set GRADLENS_TOKEN" in doctor("--endpoint", run.url)["endpoint"]
        addresses = ("--endpoint", run.url, "--prometheus", stack.url)
        wait_for(
            lambda: "Give the scrape job the token" in doctor(*addresses, GRADLENS_TOKEN="sesame")["scraping"]
        )


def test_rules_that_are_not_loaded_and_a_dead_alertmanager_are_named(tmp_path):
    (tmp_path / "rules.yml").write_text("groups: []")
    with closing(Stack(tmp_path, "prometheus-3", rules=tmp_path / "rules.yml", ports=0)) as stack:
        stack.alertmanager.kill()
        stack.alertmanager.wait()
        found = doctor("--prometheus", stack.url)
    assert "does not answer" in found["alertmanager"]
    assert found["rules"].startswith("failed: none of the alerts is loaded")
    assert "any run" in found["scraping"]


def test_addresses_where_nothing_or_something_else_answers_fail(stack):
    with closing(StagedRun()) as run, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        nothing = f"127.0.0.1:{dead.getsockname()[1]}"
        for endpoint, prometheus, cause in ((nothing, nothing, "refused"), (stack.url, run.url, "404")):
            found = doctor("--endpoint", endpoint, "--prometheus", prometheus)
            assert cause in found["endpoint"]
            assert cause in found["prometheus"]


@pytest.mark.parametrize(
    ("environment", "check", "text"),
    [
        ({"GRADLENS_PORT": "many"}, "settings", "failed: GRADLENS_PORT: port must be a whole number"),
        ({"GRADLENS_DIRECTORY": f"{__file__}/runs"}, "directory", "Set GRADLENS_DIRECTORY"),
        ({"GRADLENS_TOKEN_FILE": f"{__file__}.absent"}, "access", "No such file"),
        ({"SLURM_JOB_ID": "7"}, "access", "Set GRADLENS_HOST=0.0.0.0"),
        ({"OTEL_SDK_DISABLED": "true"}, "sdk", "no metrics"),
        (
            {"OTEL_METRICS_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "json"},
            "otlp",
            "http/protobuf or grpc",
        ),
    ],
)
def test_trouble_in_the_environment_is_named(environment, check, text):
    found = doctor(**environment)
    assert list(found) == [check]
    assert text in found[check]


def test_a_busy_port_is_a_warning():
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert doctor(GRADLENS_PORT=str(port))["port"].startswith(f"warning: port {port} is taken")


@pytest.mark.parametrize("address", ["", "ftp://a", "a:port", "http://[", "a b"])
def test_a_malformed_address_is_bad_input(address):
    assert CliRunner().invoke(main, ["doctor", "--endpoint", address]).exit_code == 2
