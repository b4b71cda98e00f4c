#!/bin/sh
# Makes the files of a small Debian that boots under qemu, for the tests in tests/service.
#
#   sudo scripts/make-debian-root.sh DIR
set -eu

root=$1
rm -rf "$root" "$root.partial"
mkdir -p "$(dirname "$root")"
# The kernel is only unpacked, since its package would make an initramfs for this machine's disks.
# shellcheck disable=SC2016
mmdebstrap --variant=apt --mode=root --skip=cleanup/apt/lists \
    --include=systemd,systemd-sysv,udev,dbus,kmod,tiny-initramfs-core,python3,libstdc++6,sudo,curl \
    --include=iproute2,openssh-server \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
    --chrooted-customize-hook='set -e; cd /tmp
        kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n "s/.*Depends: //p")
        apt-get download "$kernel"
        dpkg-deb --extract "$kernel"_*.deb kernel
        version=$(ls kernel/lib/modules)
        mv kernel/lib/modules /usr/lib/
        mv "kernel/boot/vmlinuz-$version" /boot/vmlinuz
        depmod "$version"
        mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk "$version"
        rm -r /var/lib/apt/lists/*' \
    bookworm "$root.partial"
mv "$root.partial" "$root"
