# shellcheck shell=sh disable=SC2154
# Makes a stock Debian or Ubuntu image fit for work. It runs as root, as part of the user data,
# which has set $engine, $gpu_stack, $init_command, $status_file and $log_file.
# It runs at every boot, so each step can be repeated.

set -eu
umask 022
export DEBIAN_FRONTEND=noninteractive
exec </dev/null >>"$log_file" 2>&1

has() { command -v "$1" >/dev/null; }
has_systemd() { [ -d /run/systemd/system ]; }

# The boot probe shows the status file, until that says "ready" and names this boot.
begin() {
  step=$1
  echo "is still $step" >"$status_file"
  : >"$log_file"
}

report_failure() {
  echo "failed while $step, with exit status $1: $(tail -n 4 "$log_file" | tail -c 600)" >"$status_file"
}

# GCE repeats its startup script by itself. cloud-init runs user data only once, which would leave a
# rebooted VM without the mounts that InstanceInitCommand makes.
repeat_at_every_boot() {
  case $0 in
    /var/lib/cloud/instance*) install -D -m 700 "$0" /var/lib/cloud/scripts/per-boot/dispatch ;;
  esac
}

# An upgrade restarts the engine, and needrestart would restart it for any library's upgrade too.
stop_upgrades() {
  begin "switching off automatic upgrades"
  mkdir -p /etc/apt/apt.conf.d /etc/needrestart/conf.d
  echo 'APT::Periodic::Enable "0";' >/etc/apt/apt.conf.d/99dispatch
  echo "\$nrconf{restart} = 'l';" >/etc/needrestart/conf.d/dispatch.conf
  if has_systemd; then
    for unit in apt-daily.timer apt-daily-upgrade.timer apt-daily-upgrade.service; do
      systemctl mask --now "$unit" || true # the image may not have it
    done
  fi
}

# The runner is started over SSH, and must outlive that login.
keep_processes_after_logout() {
  has_systemd || return 0
  settings=/etc/systemd/logind.conf.d/zz-dispatch.conf
  [ ! -e $settings ] || return 0
  begin "switching off KillUserProcesses"
  mkdir -p "${settings%/*}"
  printf '[Login]\nKillUserProcesses=no\n' >$settings
  systemctl try-restart systemd-logind
}

install_what_is_missing() {
  packages=
  has python3 || packages="$packages python3"
  has rclone || packages="$packages rclone"
  case $engine in
    docker) has docker || packages="$packages docker.io" ;;
    podman) has podman || packages="$packages podman catatonit" ;;
  esac
  [ "$packages" ] || return 0
  begin "installing$packages"
  has apt-get || { echo "the image has no apt-get: use Debian or Ubuntu"; exit 1; }
  # At first boot, the network may not be up yet, and another apt may hold the lock.
  for pause in 0 5 10 20 40; do
    sleep $pause
    apt-get -qq update || true # one broken source need not stop the install
    # shellcheck disable=SC2086
    apt-get -qq -o DPkg::Lock::Timeout=120 install $packages && return
  done
  exit 1
}

# With live-restore, containers keep running if dockerd restarts after all.
start_docker() {
  begin "starting docker"
  mkdir -p /etc/docker
  python3 - <<'END'
import json, pathlib
path = pathlib.Path("/etc/docker/daemon.json")
settings = json.loads(path.exists() and path.read_text().strip() or "{}")
path.write_text(json.dumps({"live-restore": True, **settings}, indent=2))
END
  if has_systemd; then
    systemctl enable --now docker
    systemctl reload docker || true # a docker from another source may not be able to
  fi
}

check_nvidia() {
  begin "looking for NVIDIA's driver and container toolkit"
  for program in nvidia-smi nvidia-ctk; do
    has $program || { echo "there is no $program: give this type a GPU image as its ImageID"; exit 1; }
  done
  if [ "$engine" = podman ]; then nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml; fi
}

step=starting
trap 'report_failure $?' EXIT
# A VM of the loopback cloud is the user's own machine, which we must not change.
if [ -z "${DISPATCH_LOOPBACK_ADDRESS-}" ]; then
  repeat_at_every_boot
  stop_upgrades
  keep_processes_after_logout
  install_what_is_missing
  if [ "$engine" = docker ]; then start_docker; fi
  if [ "$gpu_stack" = cuda ] && [ "$engine" != process ]; then check_nvidia; fi
fi
begin "running InstanceInitCommand"
sh -c "$init_command"
trap - EXIT
echo "ready $(cat /proc/sys/kernel/random/boot_id)" >"$status_file"
