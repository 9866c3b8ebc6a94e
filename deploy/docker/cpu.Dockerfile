# From the project's root: docker build -f deploy/docker/cpu.Dockerfile -t tutti-worker-cpu .
FROM python:3.12-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tutti
WORKDIR /src
# A fixed instruction set, since the image runs on other machines than the one that builds it.
ARG CPU_FLAGS="-DGGML_SSE42=ON -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
# llama.cpp is compiled before the source is copied, so that a change to Tutti reuses the layer.
COPY pyproject.toml scripts/llamacpp.cmake ./
RUN CMAKE_ARGS="-DGGML_NATIVE=OFF $CPU_FLAGS -DGGML_RPC=ON \
        -DCMAKE_PROJECT_llama.cpp_INCLUDE=/src/llamacpp.cmake" \
    /opt/tutti/bin/pip install --no-cache-dir --no-binary=llama-cpp-python \
        "$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)"
COPY . .
RUN /opt/tutti/bin/pip install --no-cache-dir ".[llamacpp]"

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /data tutti \
    && install -d -o tutti -g tutti /data/.cache
COPY --from=build /opt/tutti /opt/tutti
ENV PATH=/opt/tutti/bin:$PATH \
    HOME=/data \
    TUTTI_HOME=/data \
    TUTTI_HOST=0.0.0.0 \
    TUTTI_PROBE_PORT=8001
USER 10001
WORKDIR /data
# The first two are used only without --join, when the node hosts a coordinator.
EXPOSE 8000 50051 8001
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['TUTTI_PROBE_PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
# tini reaps what a killed worker leaves behind, and passes SIGTERM to the supervisor alone.
ENTRYPOINT ["tini", "--", "runner"]
