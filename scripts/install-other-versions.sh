#!/bin/sh
# Installs the versions of NVIDIA's packages that JetPack has, each in a folder of its own under
# build/versions, since one environment can hold only one of each. Two libraries that run draft
# heads, with which the tests compare ours, go there too, since they pin older transformers.
set -eu

install() {
    folder="build/versions/$1"
    shift
    [ -d "$folder" ] && return
    rm -rf "$folder.partial"
    .venv/bin/pip install -q --no-deps --target "$folder.partial" "$@"
    mv "$folder.partial" "$folder"
}

install head-oracles speculators==0.9.0 dflash==0.1.0 loguru==0.7.3

[ "$(uname -m)" = x86_64 ] || exit 0
install cuda-12.6 cuda-bindings==12.9.11 nvidia-cuda-nvrtc-cu12==12.6.85
install tensorrt-10.3 tensorrt-cu12-bindings==10.3.0
install tensorrt-10.13 tensorrt-cu13-bindings==10.13.3.9
install tensorrt-10.16 tensorrt-cu13-bindings==10.16.1.11
install tensorrt-11.4 tensorrt-cu13-bindings==11.4.0.106
