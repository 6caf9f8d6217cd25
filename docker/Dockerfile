# From the top of the checkout: docker build -f docker/Dockerfile -t stagein .
FROM python:3.12-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/stagein \
 && /opt/stagein/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home stagein \
 && install -d -o stagein -g stagein /data
COPY --from=build /opt/stagein /opt/stagein
ENV PATH=/opt/stagein/bin:$PATH DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
USER 10001
WORKDIR /home/stagein
ENTRYPOINT ["stagein"]
CMD ["node", "/etc/stagein/node.toml"]
