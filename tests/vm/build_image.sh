#!/usr/bin/env bash
# Builds, as root, a Debian 12 disk that is like a cloud's stock image: cloud-init and sshd, but no
# container engine. The guest has no network, so the packages that PrepareImage installs are in a
# repository on the disk. Usage: build_image.sh DIRECTORY
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
out=$(realpath -m "$1")
root=$out/root
rm -rf --one-file-system "$root"
mkdir -p "$out"

packages=(
  ca-certificates cloud-init dbus e2fsprogs ifupdown isc-dhcp-client libpam-systemd
  linux-image-cloud-amd64 openssh-server python3 sudo systemd-sysv udev
)
# Without what they only recommend, since an emulated guest installs slowly.
# shellcheck disable=SC2016
download='apt-get -qq -c "$MMDEBSTRAP_APT_CONFIG" -o Dir::Cache::Archives="$1/srv/debs" install \
  --download-only --no-install-recommends apparmor busybox-static docker.io rclone'
# shellcheck disable=SC2016
mmdebstrap --variant=apt --include="${packages[*]}" \
  --customize-hook='mkdir -p "$1/srv/debs/partial"' --customize-hook="$download" bookworm "$root"

(cd "$root/srv/debs" && apt-ftparchive packages . >Packages)
echo 'deb [trusted=yes] file:/srv/debs ./' >"$root/etc/apt/sources.list"

# For `docker import`, since the guest reaches no registry.
dpkg-deb --extract "$root"/srv/debs/busybox-static_*.deb "$out/busybox"
for applet in $("$out/busybox/bin/busybox" --list); do
  [ "$applet" = busybox ] || ln -sf busybox "$out/busybox/bin/$applet"
done
tar -C "$out/busybox" -cf "$root/srv/busybox.tar" bin

# For the test of our systemd unit, which copies the current source over this.
"$project/.venv/bin/pip" install --quiet --python-version 3.11 --only-binary :all: \
  --target "$root/opt/dispatch/lib/python3.11/site-packages" "$project"
chroot "$root" python3 -m venv --without-pip /opt/dispatch
printf '#!/bin/sh\nexec /opt/dispatch/bin/python -m dispatch "$@"\n' >"$root/opt/dispatch/bin/dispatch"
chmod +x "$root/opt/dispatch/bin/dispatch"

# NoCloud alone, so that the guest asks no metadata address. `ubuntu` is the user that `init` names.
cat >"$root/etc/cloud/cloud.cfg.d/90-test.cfg" <<'END'
datasource_list: [NoCloud]
ssh_genkeytypes: [ed25519]
apt: {preserve_sources_list: true}
locale: false
system_info: {default_user: {name: ubuntu}}
END
echo '/dev/vda / ext4 defaults,noinit_itable 0 0' >"$root/etc/fstab"
: >"$root/etc/machine-id"
echo guest >"$root/etc/hostname"
echo '127.0.0.1 localhost guest' >"$root/etc/hosts"
rm -f "$root"/etc/ssh/ssh_host_* "$root/etc/resolv.conf"

# Emulated, a boot probe takes seconds, and the probes would leave the set-up half of the CPU.
mkdir -p "$root/etc/systemd/system/user.slice.d"
printf '[Slice]\nCPUWeight=10\n' >"$root/etc/systemd/system/user.slice.d/test.conf"

# Two things that stock images do, and that running work has to survive.
mkdir -p "$root/etc/systemd/logind.conf.d"
printf '[Login]\nKillUserProcesses=yes\nKillExcludeUsers=\n' >"$root/etc/systemd/logind.conf.d/test.conf"
printf '[Service]\nType=oneshot\nExecStart=/bin/false\n[Install]\nWantedBy=multi-user.target\n' \
  >"$root/etc/systemd/system/always-fails.service"
chroot "$root" systemctl enable always-fails.service

cp "$root"/boot/vmlinuz-* "$out/kernel"
cp "$root"/boot/initrd.img-* "$out/initrd"
rm -f "$out/disk.part"
mke2fs -q -t ext4 -d "$root" "$out/disk.part" 3G
rm -rf --one-file-system "$root" "$out/busybox"
mv "$out/disk.part" "$out/disk"
