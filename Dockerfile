# Runs a bundle on an NVIDIA GPU, without torch. docs/gpus.md has the commands.
# CUDA and TensorRT come as wheels, and the NVIDIA Container Toolkit brings the driver: 580 or later.
FROM python:3.12-slim

ARG EXTRAS=tensorrt,cuda
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[${EXTRAS}]"

RUN useradd --create-home rvit && install -d -o rvit /plans /work
USER rvit
WORKDIR /work
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video RVIT_BUNDLE=/bundle
ENTRYPOINT ["rvit-deploy"]
CMD ["doctor"]
