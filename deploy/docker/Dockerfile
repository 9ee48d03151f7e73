# From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t gradlens-otel .
# For CUDA, add --build-arg BASE=IMAGE, with an image that has torch and Python 3.11 or newer. Its torch is kept.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
USER root
COPY . /source
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /built /source

FROM ${BASE}
USER root
# Used only if the base has no torch, since the default build for Linux brings gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Into the base's own Python, so that its torchrun finds the package.
ARG PIP_BREAK_SYSTEM_PACKAGES=1
RUN python3 -c "import torch" 2>/dev/null || python3 -m pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch
COPY --from=build /built /built
RUN python3 -m pip install --no-cache-dir "$(ls /built/*.whl)[otlp]" \
    && install -d -o 65532 -g 65532 /work

USER 65532:65532
WORKDIR /work
ENV HOME=/work USER=trainer GRADLENS_HOST=0.0.0.0 GRADLENS_PORT=19640
EXPOSE 19640
HEALTHCHECK --start-period=2m --timeout=10s CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GRADLENS_PORT'])); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
CMD ["gradlens-otel", "demo"]
