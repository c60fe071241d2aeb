# This image has never been built. docs/moving.md says what has been checked instead.
# From the root of a clone: docker build -f docker/Dockerfile -t hpu-specdec .

# Intel's image has the Gaudi software, PyTorch, vLLM's `empty` build and vllm-gaudi.
# The name is unconfirmed: it is Intel's pattern, with the versions from the notes of vllm-gaudi 0.33.
# If the pull fails, give Intel's name with --build-arg BASE_IMAGE=...
ARG BASE_IMAGE=vault.habana.ai/gaudi-docker/1.24.3/ubuntu24.04/habanalabs/vllm-0.33.0-ptupstream-2.14.1:latest
# hadolint ignore=DL3007
FROM ${BASE_IMAGE}

WORKDIR /opt/hpu-specdec
COPY . source
# Hold four packages at the image's builds. If one is missing or does not suit us, the build then
# fails, where pip would otherwise bring in PyPI's, which for PyTorch and vLLM are for CUDA.
RUN python3 -m pip list --format=freeze > base.txt \
    && for name in torch vllm numba transformers; do \
        grep -i "^$name==" base.txt >> held.txt \
            || { echo "The base image has no $name." >&2; exit 1; }; \
    done \
    && python3 -m pip install --no-cache-dir --constraint held.txt ./source

# vllm-gaudi stays installed, and VLLM_PLUGINS keeps vLLM from loading it.
ENV VLLM_TARGET_DEVICE=hpu VLLM_PLUGINS=hpu_specdec

EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
