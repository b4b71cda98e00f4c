#!/bin/sh
# Installs what some tests need: emulators for the NEON and AVX-512 kernels, a browser, and
# systemd's checker. Where that takes a password, it only prints the command, and those tests skip.
# With --machine, also what the virtual machines of `make test-machine` and `test-fleet` need.
set -eu

packages=""
need() {
    command -v "$1" >/dev/null || [ -d "$1" ] || packages="$packages $2"
}
if [ "$(uname -m)" = x86_64 ]; then
    need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
    need qemu-aarch64 qemu-user
    need /usr/include/simde libsimde-dev
    if [ "${1:-}" = --machine ]; then
        need qemu-system-x86_64 qemu-system-x86
        need mmdebstrap mmdebstrap
        need /sbin/mke2fs e2fsprogs
        need ssh openssh-client
        need curl curl
    fi
fi
need systemd-analyze systemd
need ip iproute2
need chromedriver "chromium chromium-driver"

[ -n "$packages" ] || exit 0
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "To run every test: sudo apt-get install$packages" >&2
    exit 0
fi
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null
