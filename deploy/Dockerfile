# From the repository's root: docker build -f deploy/Dockerfile -t whetstone .
FROM python:3.11-slim-bookworm AS plain

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt torch
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[team]" \
    && useradd --create-home whetstone \
    && install -d -o whetstone /data

USER whetstone
ENV WHETSTONE_HOME=/data HF_HOME=/data/hub
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["whetstone"]
CMD ["serve", "--host", "0.0.0.0"]

# For a worker with GPUs: add `--target with-compiler`. Triton, and so flex attention, compiles C when it starts.
FROM plain AS with-compiler
USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
USER whetstone

# For an engine with GPUs: add `--target with-vllm`. The image has no nvcc, so FlashInfer needs its precompiled kernels.
FROM with-compiler AS with-vllm
USER root
RUN python -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir "vllm==0.32.*" \
    && PIP_NO_CACHE_DIR=1 /opt/vllm/bin/python -m flashinfer download-kernels \
    && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm
USER whetstone

FROM plain
