# One image for the engines, the proxy and the pool. From the repository's root:
#   docker build -f kubernetes/Dockerfile --build-arg BASE_IMAGE=VLLM_ASCEND_IMAGE -t IMAGE .
# BASE_IMAGE is vllm-ascend's image for your chip, of release 0.23 or 0.35. See docs/kubernetes.md.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

COPY . /tmp/vllm-ascend-kv
RUN python3 -m pip install --no-cache-dir /tmp/vllm-ascend-kv \
    && rm -rf /tmp/vllm-ascend-kv \
    && ascend-kv --help

# The base's ENTRYPOINT stays: it sets CANN's variables, and then runs the container's arguments.
