#!/bin/sh
# Mooncake's wheel links these even for TCP. Install them if that is permitted, otherwise print the command.
PATH="$PATH:/sbin:/usr/sbin"
missing=
for library in libibverbs.so.1 libnuma.so.1 libcurl.so.4; do
    ldconfig -p | grep -qF "$library" || missing="$missing $library"
done
[ -z "$missing" ] && exit 0

if command -v apt-get >/dev/null; then
    install="apt-get update -qq && apt-get install -y -qq libibverbs1 libnuma1 libcurl4"
else
    install="dnf install -y libibverbs numactl-libs libcurl"
fi
if [ "$(id -u)" = 0 ]; then
    sh -c "$install" && exit 0
elif sudo -n true 2>/dev/null; then
    sudo -n sh -c "$install" && exit 0
fi
echo "Mooncake needs$missing. Run this, then run make again:" >&2
echo "    sudo sh -c '$install'" >&2
exit 1
