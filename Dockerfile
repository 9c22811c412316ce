FROM python:3.12-slim AS build
# Such as "[train,speech]". With none, the image has no PyTorch.
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/roundhouse && /opt/roundhouse/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.12-slim
COPY --from=build /opt/roundhouse /opt/roundhouse
RUN useradd --uid 10001 --no-create-home --home-dir /data roundhouse && install -d -o roundhouse -m 700 /data
# Kernels are compiled into the volume at the first start, for the processor that the container then has.
ENV PATH=/opt/roundhouse/bin:$PATH ROUNDHOUSE_HOME=/data/home HF_HOME=/data/huggingface ROUNDHOUSE_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8866
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8866); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["roundhouse"]
CMD ["serve"]
