#!/bin/sh
# Installs the programs that the tests drive, if they are missing.
set -eu
PATH="$PATH:/usr/sbin:/sbin"

missing=""
need() { command -v "$1" >/dev/null 2>&1 || missing="$missing $2"; }

need redis-server redis-server
if [ "$(uname)" = Darwin ]; then
    [ -z "$missing" ] || brew install redis
    command -v nginx >/dev/null 2>&1 || brew install nginx
    javac -version >/dev/null 2>&1 || brew install --cask temurin
    [ -d "/Applications/Google Chrome.app" ] || brew install --cask google-chrome
    exit
fi
command -v google-chrome >/dev/null 2>&1 || need chromium chromium
need curl curl
need openssl openssl
need ip iproute2
need nft nftables
need nginx nginx-light
need javac default-jdk-headless
need systemd-analyze systemd
ldconfig -p | grep -q libopenblas || missing="$missing libopenblas0-pthread"
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null 2>&1; then
    echo "The tests need these packages; install them and try again:$missing" >&2
    exit 1
fi
[ "$(id -u)" = 0 ] && as_root="env" || as_root="sudo"
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
