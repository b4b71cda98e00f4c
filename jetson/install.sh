#!/bin/sh
# Installs this kit. It needs Python, and no network, compiler or ensurepip.
#
#   sudo ./install.sh                   edgespec, and the service with the kit's bundle
#   sudo ./install.sh --tune            the same, tuned for this GPU in about two minutes
#   sudo ./install.sh --check           kept only if healthy; also --check-command=C, --allow-degraded
#   ./install.sh --prefix DIR           only edgespec, as DIR/bin/edgespec
set -eu
umask 022

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

kit=$(cd "$(dirname "$0")" && pwd)
if [ "$#:${1:-}" = 2:--prefix ]; then
    prefix=$(realpath -m -- "$2") with_service=no
else
    prefix=/opt/edgespec with_service=yes
    for flag; do
        case $flag in
        --tune | --check | --check-command=* | --allow-degraded) ;;
        *) fail "these arguments are not known; give none, --tune, --check, --check-command=COMMAND, --allow-degraded, or only --prefix DIR." ;;
        esac
    done
fi
[ "$with_service" = no ] || [ "$(id -u)" = 0 ] || fail "installing the service needs root; use sudo."

(cd "$kit" && sha256sum --quiet --check SHA256SUMS >&2) || fail "the kit is damaged; copy it again."
python=${PYTHON:-/usr/bin/python3}
wanted=$(cat "$kit/python-version")
found=$("$python" -c 'import platform, sys; print("%d.%d" % sys.version_info[:2], platform.machine())') ||
    fail "$python does not run; set PYTHON to this board's Python."
[ "${found#* }" = aarch64 ] ||
    fail "the kit is for Python $wanted aarch64, and this is $found; copy it to the board, and run this there."
[ "$found" = "$wanted aarch64" ] ||
    fail "the kit is for Python $wanted aarch64, and this is $found; make it with this board's --jetpack."

# Each set of wheels gets a folder of its own, so the running service keeps its files until it is replaced.
environment=$prefix/environments/$(grep ' wheels/' "$kit/SHA256SUMS" | sha256sum | cut -c1-12)
marker=installed-by-edgespec
if [ ! -e "$environment/$marker" ]; then
    rm -rf "$environment"
    # TensorRT's bindings are among the system's packages. The kit's pip is newer than JetPack's.
    "$python" -m venv --without-pip --system-site-packages "$environment"
    pip=$(find "$kit/wheels" -name 'pip-*.whl')
    PYTHONPATH=$pip "$environment/bin/python" -m pip --isolated --disable-pip-version-check install \
        --quiet --no-index --no-deps --ignore-installed --root-user-action=ignore "$kit"/wheels/*.whl
    sync
    touch "$environment/$marker"
fi

link=$prefix/bin/edgespec
if [ "$with_service" = yes ]; then
    if [ -e "$kit/edgespec.toml" ]; then set -- "$@" --config "$kit/edgespec.toml"; fi
    "$environment/bin/edgespec" service install "$kit/bundle" "$@"
    link=/usr/local/bin/edgespec
fi

# The one before stays, to go back to.
environment_of() { dirname "$(dirname "$(readlink "$1" || echo /)")"; }
before=$(environment_of "$link")
serving=$(environment_of /usr/local/bin/edgespec)
if [ "$before" != "$environment" ]; then
    for other in "$prefix"/environments/*; do
        case $other in
        "$environment" | "$before" | "$serving") ;;
        *) [ ! -e "$other/$marker" ] || rm -rf "$other" ;;
        esac
    done
fi
mkdir -p "$(dirname "$link")"
ln -sfn "$environment/bin/edgespec" "$link"
echo "Installed $link."
