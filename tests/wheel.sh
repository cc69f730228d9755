#!/usr/bin/env bash
# Builds the wheel, installs it into a new environment, and runs the demo by name from an empty folder.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
"$clone/.venv/bin/pip" wheel --quiet --no-deps "$clone"
"$clone/.venv/bin/python" -m venv environment
# The dependencies are borrowed, to spare gigabytes. The clone's own editable install is not seen this way.
site='import site; print(site.getsitepackages()[0])'
environment/bin/pip install --quiet --no-deps ./*.whl
"$clone/.venv/bin/python" -c "$site" >"$(environment/bin/python -c "$site")/dependencies.pth"
mkdir empty && cd empty
../environment/bin/python -c 'import mil_lightning, sys; assert mil_lightning.__file__.startswith(sys.prefix)'
../environment/bin/lightning run demo 2>../errors
test -s runs/demo/report.html
diff /dev/null ../errors
