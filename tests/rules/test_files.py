import re

import pytest
from click.testing import CliRunner

from gradlens_otel.catalog import KINDS
from gradlens_otel.rules.__main__ import main
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from tests.support.stack import SHIPPED_ALERTMANAGER, SHIPPED_RULES
from tests.support.tools import ROOT, output_of, tool

NAMES = {rule["alert"] for rule in alert_rules(RuleOptions())}


def test_every_kind_but_the_passing_ones_has_an_alert():
    assert [kind.name for kind in KINDS.values() if kind.alert not in NAMES] == ["spike", "protection"]


def test_every_alert_has_a_runbook_section_on_what_to_check_and_do():
    sections = dict(
        re.findall(
            r"^## (Gradlens\w+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/runbook.md").read_text(), re.M | re.S
        )
    )
    assert set(sections) == NAMES
    assert all("**Check**" in text and "**Do**" in text for text in sections.values())


def test_alertmanager_names_only_alerts_that_exist():
    assert set(re.findall(r"Gradlens[A-Z]\w+", SHIPPED_ALERTMANAGER.read_text())) <= NAMES


def test_the_example_configuration_loads_the_rules(promtool):
    assert "rules found" in output_of(promtool, "check", "config", ROOT / "deploy/prometheus/prometheus.yml")


@pytest.mark.parametrize(
    ("severity", "receivers"), [("critical", "pagerduty,slack,webhook"), ("warning", "slack,webhook")]
)
def test_alertmanager_routes_by_severity(severity, receivers):
    amtool = tool("alertmanager", "amtool")
    assert "SUCCESS" in output_of(amtool, "check-config", SHIPPED_ALERTMANAGER)
    route = ("config", "routes", "test", f"--config.file={SHIPPED_ALERTMANAGER}", f"severity={severity}")
    assert output_of(amtool, *route).strip() == receivers


def test_the_command_prints_the_shipped_rules_by_default():
    assert CliRunner().invoke(main).output == SHIPPED_RULES.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--died-after", "5 minutes"], "died_after must be a duration"),
        (["--incident-hold", "0s"], "incident_hold must be a duration"),
        (["--died-after", "7h"], "longer than died_after"),
        (["--selector", "job=training"], "not label matchers"),
        (["--target", ""], "not label matchers"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(arguments, cause):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert cause in result.output
