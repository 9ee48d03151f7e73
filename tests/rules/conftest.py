import subprocess

import pytest
import yaml

from tests.support.stack import SHIPPED_RULES


@pytest.fixture
def check(promtool, tmp_path):
    def run(inputs, expectations, rules=SHIPPED_RULES):
        case = {
            "interval": "1m",
            "input_series": inputs,
            "alert_rule_test": [one for one in expectations if "alertname" in one],
            "promql_expr_test": [one for one in expectations if "expr" in one],
        }
        file = tmp_path / "test.yml"
        file.write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": [case]}))
        done = subprocess.run([promtool, "test", "rules", file], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
