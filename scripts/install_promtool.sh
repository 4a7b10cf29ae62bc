#!/bin/sh
# Puts Prometheus's promtool, which tests the alerts, into FOLDER. It needs no root, and starts no service.
# Usage: sh scripts/install_promtool.sh FOLDER
set -eu
mkdir -p "$1"
cd "$1"
if installed=$(command -v promtool); then
    ln -sf "$installed" promtool
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "The tests need promtool, which comes with Prometheus. Put it on the PATH, then run make again." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/partial"
# Package lists of our own, since the system's may be missing or stale and only root can update them.
set -- -qq -o Dir::State::lists="$scratch" -o Dir::Cache="$scratch" -o APT::Sandbox::User="$(id -un)"
apt-get "$@" update
# Up to Debian 12, promtool is in the server's package.
package=$(apt-cache "$@" pkgnames promtool | grep -x promtool || echo prometheus)
(cd "$scratch" && apt-get "$@" download "$package")
dpkg-deb --extract "$scratch"/*.deb "$scratch/files"
mv -f "$scratch/files/usr/bin/promtool" promtool
