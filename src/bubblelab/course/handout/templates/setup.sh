#!/usr/bin/env bash
# Gradescope runs this once, to build the autograder's image.
set -euo pipefail
cd "$(dirname "$0")"

python=
for candidate in python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
if [ -z "$python" ]; then
    apt-get update
    apt-get install -y python3.11-venv && python=python3.11 || { apt-get install -y python3-venv; python=python3; }
fi
"$python" -m venv venv
venv/bin/pip install --no-cache-dir -r requirements.txt
venv/bin/pip install --no-cache-dir -e .
