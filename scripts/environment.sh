# Sourced by the other scripts: makes .venv if need be, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# The tests start hundreds of processes, and without cached bytecode each compiles all that it imports.
unset PYTHONDONTWRITEBYTECODE
[ -d .venv ] || python3 -m venv .venv
. .venv/bin/activate
python -c 'import importlib.util as u; raise SystemExit(not u.find_spec("torch"))' || pip install --quiet torch==2.13.0
