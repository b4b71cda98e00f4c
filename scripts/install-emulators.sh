#!/bin/sh
# Installs what the tests need to run the NEON and AVX-512 kernels on an x86-64 CPU without them.
# Where that takes a password, it only prints the command, and those tests are skipped.
set -eu

packages="g++-aarch64-linux-gnu qemu-user libsimde-dev"

[ "$(uname -m)" = x86_64 ] || exit 0
if command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null &&
    [ -d /usr/include/simde ]; then
    exit 0
fi
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "To test every instruction set, run: sudo apt-get install $packages" >&2
    exit 0
fi
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null
