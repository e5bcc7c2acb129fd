# From the top of the checkout: docker build --file deploy/Dockerfile --tag REGISTRY/maskwork .
# torch's wheels bring CUDA and NCCL, and the node brings the driver. Triton needs this image's compiler as it runs.
FROM python:3.12

WORKDIR /src
COPY pyproject.toml setup.py constraints.txt README.md LICENSE ./
COPY maskwork maskwork
RUN pip install --no-cache-dir --constraint constraints.txt '.[formats,remote,report,wandb,mlflow,triton,datatrove]'

RUN useradd --create-home --uid 1000 maskwork
USER 1000
WORKDIR /home/maskwork
ENTRYPOINT ["maskwork"]
