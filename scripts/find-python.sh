#!/bin/sh
# Prints a Python that is new enough: the one named, or else the first that is found.
# macOS's own is 3.9, and Homebrew's folders are not always on the PATH.

suits() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$1"
}

if [ -n "$1" ]; then
    suits "$1" && exit
    echo "$1 is not Python 3.11 or newer: name another, or leave PYTHON out." >&2
    exit 1
fi
for folder in "" "${HOMEBREW_PREFIX:-/opt/homebrew}/bin/" /usr/local/bin/ "$HOME/.local/bin/"; do
    for version in 3 3.13 3.12 3.11 3.14; do
        suits "${folder}python$version" && exit
    done
done
if [ "$(uname)" = Darwin ]; then
    command="brew install python@3.13"
else
    command="sudo apt install python3.11-venv"
fi
echo "Tutti needs Python 3.11 or newer. Get it with: $command" >&2
exit 1
