#!/usr/bin/env bash
# Builds the image and trains in it, without a Docker engine or a registry: `make image`.
# It needs root, and Debian's buildah and debootstrap. Debian forky, whose Python is 3.14,
# substitutes for the python:3.14-slim image.
set -euo pipefail
cd "$(dirname "$0")/.."
temporary_directory=$(mktemp -d)
trap 'rm -rf --one-file-system "$temporary_directory"' EXIT
export BUILDAH_ISOLATION=chroot
buildah() {
    command buildah --root "$temporary_directory/images" --runroot "$temporary_directory/run" \
        --storage-driver vfs "$@"
}

base=$(buildah from scratch)
rootfs=$(buildah mount "$base")
debootstrap --variant=minbase --include=python-is-python3,python3-pip,python3-venv \
    forky "$rootfs" '' sid >"$temporary_directory/log" ||
    { cat "$temporary_directory/log"; exit 1; }
# Give pip the host's CA certificates.
cp /etc/ssl/certs/ca-certificates.crt "$rootfs/etc/ssl/certs/"
buildah config --env PATH=/usr/sbin:/usr/bin "$base"
buildah commit --quiet --rm "$base" docker.io/library/python:3.14-slim

buildah build --quiet --pull-never --file docker/Dockerfile \
    --ignorefile docker/Dockerfile.dockerignore --tag monteq .
container=$(buildah from --pull-never monteq)
buildah run "$container" -- python - <tests/deployment/learn_in_image.py
# This user may write neither to the home directory nor to Numba's cache.
buildah run --user 1234 --env MONTEQ_DATABASE_URL=sqlite:////tmp/monteq.db "$container" -- \
    python - <tests/deployment/learn_in_image.py
