# The image that `launch_image` names:
#   docker build --platform linux/amd64 --build-arg DEVICE=tpu --tag IMAGE .
# CUDA and libtpu come as wheels, so DEVICE=gpu and DEVICE=tpu share this base.
FROM python:3.12-slim-bookworm

ARG DEVICE=tpu
# As for setup.sh, such as hf,wandb.
ARG EXTRAS=
# GKE mounts the GPU driver at /usr/local/nvidia. Pyxis mounts it only if NVIDIA_* ask for it.
ENV PATH=/durax/.venv/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1
WORKDIR /durax

# The pins install before the source is copied, so that an edit doesn't download them again.
COPY setup.sh pyproject.toml README.md base.yml ./
COPY requirements requirements
RUN mkdir -p configs src/durax && touch src/durax/__init__.py \
    && ./setup.sh "DEVICE=$DEVICE" "EXTRAS=$EXTRAS"

COPY . .
RUN python -m compileall -q src && durax config >/dev/null

CMD ["durax", "--help"]
