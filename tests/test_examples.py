import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_dipeptide_example_and_the_readme_agree_with_openmm(tmp_path):
    readme_example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
    # The second run finds the first one's model in the cache.
    for arguments, folder in (([ROOT / "examples" / "alanine_dipeptide.py"], tmp_path), (["-c", readme_example], ROOT)):
        run = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        value, error = map(float, re.search(r"([\d.]+) ± ([\d.]+) kJ/mol", run.stdout).groups())
        # Langevin dynamics with Metropolis torsion jumps gives 9.55 ± 0.08 kJ/mol for 0 < φ < 2.3.
        # The README takes all of φ > 0, which lowers that by about 0.01.
        assert error < 0.12
        assert value == pytest.approx(9.55, abs=4 * (error**2 + 0.08**2) ** 0.5)
    assert "Training" not in run.stderr
