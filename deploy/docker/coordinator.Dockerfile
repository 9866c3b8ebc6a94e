# From the project's root: docker build -f deploy/docker/coordinator.Dockerfile -t tutti-coordinator .
FROM python:3.12-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/tutti \
    && /opt/tutti/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /data tutti
COPY --from=build /opt/tutti /opt/tutti
ENV PATH=/opt/tutti/bin:$PATH \
    HOME=/data \
    TUTTI_HOME=/data \
    TUTTI_HOST=0.0.0.0
USER 10001
WORKDIR /data
EXPOSE 8000 50051
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('TUTTI_PORT', 8000))); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["tini", "--", "coordinator"]
