#!/bin/sh
# Installs a kit into an aarch64 Python under qemu-user, serves its bundle, and asks for a command.
# It needs micromamba, qemu-user, g++-aarch64-linux-gnu and curl, and takes some minutes.
#
#   scripts/try-kit-under-qemu.sh KIT
set -eu

kit=$(realpath "$1")
version=$(cat "$kit/python-version")
work=$(mktemp -d)
server=""
trap '[ -z "$server" ] || kill "$server"; rm -rf "$work"' EXIT

micromamba create -q -y -p "$work/arm" -c conda-forge --platform linux-aarch64 "python=$version"
# Like a board's, this Python has no pip.
rm -rf "$work/arm/lib/python$version/ensurepip" "$work/arm/lib/python$version/site-packages/"*
# Without binfmt_misc, a script must stand in for the interpreter. Its name tells Python the venv.
mv "$work/arm/bin/python$version" "$work/arm/bin/emulated"
cat >"$work/arm/bin/python$version" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -cpu cortex-a76 -L /usr/aarch64-linux-gnu -0 "\$0" "$work/arm/bin/emulated" "\$@"
SCRIPT
chmod +x "$work/arm/bin/python$version"

mkdir -p "$work/prefix/environments/not-ours"
PYTHON="$work/arm/bin/python$version" "$kit/install.sh" --prefix "$work/prefix"
test -d "$work/prefix/environments/not-ours"
edgespec=$work/prefix/bin/edgespec
export XDG_CACHE_HOME="$work/cache" XDG_STATE_HOME="$work/state"
"$edgespec" run "$kit/bundle" "What is the capital of France?" --max-tokens 8 --tree-size 4

echo 'tree_size = 4' >"$work/edgespec.toml"
"$edgespec" serve "$kit/bundle" --config "$work/edgespec.toml" --socket "$work/api" &
server=$!
until curl -sf -o /dev/null --unix-socket "$work/api" http://localhost/health; do
    kill -0 "$server"
    sleep 2
done
curl -sS --fail-with-body --unix-socket "$work/api" http://localhost/v1/chat/completions -d '{
  "messages": [{"role": "user", "content": "Stop!"}],
  "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["go", "stop"]}}}}'
echo
