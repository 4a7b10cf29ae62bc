#!/bin/sh
# Usage: sh scripts/install_etcd.sh FOLDER
# Puts etcd at FOLDER/bin/etcd, for the tests of masters in high-availability mode. It installs no service.
set -eu
folder=$1
[ -x "$folder/bin/etcd" ] && exit 0

if program=$(command -v etcd); then
    mkdir -p "$folder/bin"
    ln -sf "$program" "$folder/bin/etcd"
elif command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge etcd
elif command -v apt-get >/dev/null; then
    mkdir -p "$folder"
    cd "$folder"
    apt-get download -qq etcd-server
    dpkg-deb --extract etcd-server_*.deb .
    rm etcd-server_*.deb
    ln -sfn usr/bin bin
else
    echo "The slow tests need etcd 3.4 or later. Put it on the PATH, then run make again." >&2
    exit 1
fi
