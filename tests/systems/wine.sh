#!/usr/bin/env bash
# Runs Windows's Python and PyTorch under Wine, with the wheel that `make wheel-windows` has built.
#
#   wine.sh set-up              installs what is missing into build/windows
#   wine.sh test [ARGUMENTS]    runs the one-process tests
#   wine.sh python ARGUMENTS    runs that Python
set -euo pipefail
cd "$(dirname "$0")/../.."

home=$PWD/build/windows
export WINEPREFIX=$home/wine WINEDEBUG=${WINEDEBUG:--all}
# Microsoft's runtime comes with that Python. With Wine's own, PyTorch's exceptions corrupt the heap.
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
export KMP_AFFINITY=disabled  # Intel's OpenMP asks Wine for a topology that it does not have
export MPLBACKEND=agg  # there is no display, but on Windows Matplotlib takes one for granted
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

install() {
  .venv-wheels/bin/uv pip install --quiet --python-platform windows --python-version 3.11 \
    --target "$home/python/Lib/site-packages" "$@"
}

python() {
  # Wine's Python needs pipes or a terminal, and fails on other kinds of stream.
  true | wine "$home/python/python.exe" "$@" 2>&1 | cat
}

case ${1:-} in
set-up)
  command -v wine >/dev/null ||
    (apt-get update -qq && apt-get install -y -qq --no-install-recommends wine wine64)
  if [ ! -f "$home/.ready" ]; then
    command -v micromamba >/dev/null || {
      echo "Install micromamba, which fetches Windows's Python." >&2
      exit 1
    }
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$home/python" --channel conda-forge \
      --platform win-64 python=3.11
    wine winecfg -v win10
    install torch==2.13.0 expecttest hypothesis matplotlib numpy optuna \
      pandas pytest pytest-timeout pytest-xdist tensorboard dist/*win_amd64.whl
    touch "$home/.ready"
  fi
  install --no-deps --reinstall dist/*win_amd64.whl
  ;;
test)
  shift
  # Outside the clone, so that every process imports the wheel. It lacks only the build script.
  rm -rf "$home/suite" && mkdir "$home/suite"
  cp -r tests benchmarks docs examples pyproject.toml "$home/suite"
  cp nano_accel/csrc/build.py "$home/python/Lib/site-packages/nano_accel/csrc"
  cd "$home/suite"
  python -m pytest --numprocesses 2 --dist worksteal --timeout 600 \
    -m "not slow" "${@:-@tests/systems/one_process.txt}"
  ;;
python)
  shift
  PYTHONSAFEPATH=1 python "$@"  # or the clone's package would hide the wheel's
  ;;
*)
  sed -n '2,6s/^# \?//p' "$0" >&2
  exit 2
  ;;
esac
