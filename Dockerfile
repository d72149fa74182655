ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
ENV PATH=/opt/lossd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python -m venv /opt/lossd

# PyTorch's build: cpu, or one for CUDA such as cu130. Only torch itself comes from PyTorch's index,
# which lacks the pinned versions of other packages.
ARG TORCH_BUILD=cpu
COPY constraints.txt .
RUN pip install --constraint constraints.txt --no-deps --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" torch

# The dependencies get a layer of their own, so that a change to the code does not download them again.
COPY pyproject.toml .
RUN python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["s3"], sep="\n")' > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN pip install --no-deps .
RUN LOSSD_KERNEL_CACHE=/opt/lossd/kernels python -m lossd.engine.backends.compiled.warming \
    && chmod -R a+rX /opt/lossd/kernels

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home lossd \
    && install --directory --owner lossd --group lossd /data
COPY --from=build /opt/lossd /opt/lossd
ENV PATH=/opt/lossd/bin:$PATH LOSSD_HOST=0.0.0.0 LOSSD_PORT=8000 LOSSD_STORE=/data
ENV LOSSD_KERNEL_CACHE=/opt/lossd/kernels
# The image has no C compiler, which torch would want for some operators on CUDA.
ENV TORCH_DISABLE_NATIVE_JIT=1
# Where GKE mounts the NVIDIA driver's libraries.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['LOSSD_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["lossd"]
CMD ["serve"]
