#!/bin/sh
# Installs ansible-core and promtool in build/fleet, for the tests of jetson/ansible and
# jetson/prometheus. Debian's package is only unpacked, since installing it would start a server.
set -eu

python=$PWD/.venv/bin/python
fleet=$PWD/build/fleet
"$python" -m venv --clear --without-pip "$fleet"
"$python" -m pip --python "$fleet/bin/python" install -q --no-compile ansible-core==2.19.15

cd "$fleet"
# Later releases have it in a package of its own.
if apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; then
    dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components=2 ./usr/bin/promtool
    rm ./*.deb
else
    echo "The tests of the alert rules will skip: put promtool in $fleet/bin." >&2
fi
touch .installed
