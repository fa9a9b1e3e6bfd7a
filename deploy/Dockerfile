# From the repository's root, for a CPU or for NVIDIA's GPUs (see docs/deployment.md):
#   docker build -f deploy/Dockerfile --target cpu  -t nemo-inference:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t nemo-inference:cuda .
ARG BASE=debian:12-slim

FROM ${BASE} AS runtime
# As the first process, tini passes SIGTERM on even while the model loads, and collects ended children.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home --home-dir /data nemo
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/data \
    NEMO_INFERENCE_HOST=0.0.0.0 \
    NEMO_INFERENCE_LISTEN_WHILE_LOADING=1 \
    NEMO_INFERENCE_LOG_FORMAT=json
EXPOSE 5555
ENTRYPOINT ["tini", "--", "nemo-inference"]
CMD ["serve"]

FROM runtime AS compiler
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*

FROM compiler AS build
# An index with another build of torch, such as PyTorch's own for CPUs. The default build brings CUDA's libraries.
ARG TORCH_INDEX=
COPY requirements.txt /src/
RUN python3 -m venv /opt/venv \
 && pip install --no-cache-dir ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} --requirement /src/requirements.txt
COPY setup.py pyproject.toml MANIFEST.in README.md /src/
COPY nemo_inference /src/nemo_inference
# The install would succeed without the kernels, so the import checks that they were built.
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src \
 && python -c "import nemo_inference.kernels.cpu._native"

# Triton compiles its launcher at run time, so this image keeps the compiler. The driver comes from the host.
FROM compiler AS cuda
COPY --from=build /opt/venv /opt/venv
RUN python -c "import sys, torch, triton; sys.exit(0 if torch.version.cuda else 'this torch is not built for CUDA')"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NEMO_INFERENCE_KERNELS=triton
USER 10001
WORKDIR /data

FROM runtime AS cpu
COPY --from=build /opt/venv /opt/venv
USER 10001
WORKDIR /data
