"""A new detector needs its file, its `IncidentKind` and a line in the list."""

import os
import shutil
import subprocess
import sys

from tests.support.tools import ROOT

DETECTOR = """
from dataclasses import dataclass

from gradlens_otel.detectors.finding import Cause, Detector, Finding


@dataclass
class Unlucky(Detector):
    step: int = 13
    causes = {"superstition": Cause("It is that step.", "Touch wood.")}

    def on_step(self, sample, past):
        if sample.step >= self.step:
            return Finding("warning", self.step, "Bad luck.", clues={"symptom": "omen"})

    @staticmethod
    def reasons(evidence):
        yield "superstition", f"There was an {evidence.facts['symptom']}."
"""
JOB = """
import urllib.request, torch, gradlens_otel as gl
from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions

with gl.watch(torch.nn.Linear(1, 1), port=0, linger=0, detectors={"bad_luck": {"step": 7}}) as monitor:
    for _ in range(9):
        monitor.log(1.0)
    assert len(monitor.incidents()) == 1
    print(urllib.request.urlopen(monitor.url + "/metrics").read().decode())
print(gl.open_run(monitor.directory).explain(), render(RuleOptions()))
"""


def test_a_detector_that_is_added_in_three_places_gets_its_alert_and_its_explanation(tmp_path):
    package = shutil.copytree(ROOT / "gradlens_otel", tmp_path / "gradlens_otel")

    def insert(file, line, before="", after=""):
        (package / file).write_text((package / file).read_text().replace(line, before + line + after))

    (package / "detectors/kinds/unlucky.py").write_text(DETECTOR)
    insert(
        "catalog/kinds.py", "_DECLARED = (\n", after='IncidentKind("bad_luck", "GradlensBadLuck", "Alas."),'
    )
    insert(
        "detectors/settings.py",
        "DETECTORS: dict[Kind, type[Any]] = {\n",
        "from gradlens_otel.detectors.kinds.unlucky import Unlucky\n",
        '"bad_luck": Unlucky,',
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'exporters'}"}
    said = subprocess.check_output([sys.executable, "-c", JOB], cwd=tmp_path, env=environment, text=True)
    [active] = [
        line for line in said.splitlines() if line.startswith('gradlens_incident_active{kind="bad_luck"')
    ]
    assert ('severity="warning"' in active, float(active.split()[-1])) == (True, 1)
    assert "alert: GradlensBadLuck" in said
    assert 'gradlens_incident_active{kind="bad_luck",severity!="info"}' in said
    for words in ("Verdict: warning. Bad luck since step 7.", "There was an omen.", "Touch wood."):
        assert words in said
